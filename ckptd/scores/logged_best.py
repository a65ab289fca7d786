"""The best score that a log has at a save which is not there, as when the trainer keeps only its newest."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ckptd.model.errors import UsageError
from ckptd.model.metric import Metric
from ckptd.model.vocabulary import split_phase
from ckptd.scores.matching import Match
from ckptd.scores.saves import Saves


def logged_bests(
    saves: Saves, matches: Mapping[str, Match], wanted: Sequence[Metric]
) -> dict[str, tuple[int, float]]:
    """As `Series.logged_best`: for each wanted metric, or else for each one of validation."""
    metrics = list(wanted)
    for name in () if wanted else (each for each in matches if split_phase(each)[0] == "val"):
        with suppress(UsageError):
            metrics.append(Metric.parse(name))
    by_name = {name.casefold(): match for name, match in matches.items()}
    return {
        str(metric): found
        for metric in metrics
        if (match := by_name.get(metric.name.casefold())) and (found := _best(saves, match, metric))
    }


def _best(saves: Saves, match: Match, metric: Metric) -> tuple[int, float] | None:
    rows = {index: row for index, (_, _, row) in match.places.items() if row is not None}
    if not rows or match.pick:
        return None
    segment, counter = match.track.segments[-1], match.alignment.counter
    newest = max(rows)
    column, last = segment.column(counter), rows[newest]
    if (own := segment.index(counter, last)) is None:
        return None
    # A trainer may validate more often than it saves, so only rows that fall in with the saves count.
    stride = math.gcd(*(round(last - row) for row in rows.values())) or 1
    present = set(rows.values())
    earlier = [
        index
        for index in range(bisect_right(column, last))
        if column[index] not in present
        and (last - column[index]) % stride == 0
        and math.isfinite(segment.values[index])
        and not segment.doubt_at(index)
        and column[index] != column[index + 1]
    ]
    if not earlier:
        return None
    best = min(reversed(earlier), key=lambda index: metric.badness(segment.values[index]))
    # The checkpoints' steps may count what another of the log's counters does, and be one ahead of it.
    step = saves.all[newest].checkpoint.step
    alike = min(map(segment.column, segment.counters), key=lambda each: abs(step - each[own]))
    number = (
        alike[best] + step - alike[own]
        if abs(step - alike[own]) <= 1
        else alike[best] * step / (alike[own] or 1)
    )
    return round(number), segment.values[best]
