"""Warnings about scores that have two readings, each with the setting that chooses one."""

import json
from collections.abc import Collection, Sequence

from ckptd.logs.decimals import AMBIGUOUS
from ckptd.model.scores import Alignment
from ckptd.model.text import listed
from ckptd.scores.log import LABEL
from ckptd.scores.matching import Match
from ckptd.scores.saves import Saves
from ckptd.scores.source import ScoreSource, Track

WHERE = "at the top of the ckptd.toml in the run's home (or use [[watch.metrics]])"


def table(saves: Saves, source: ScoreSource, **keys: str | float | None) -> str:
    """A line of TOML to paste. Where the run has several series, it applies to this one alone."""
    given = source.settings.model_dump(exclude_none=True) if source.settings else {}
    given |= {"file": source.pattern, **keys} | (
        {"series": saves.series_names[0]} if saves.has_neighbours else {}
    )
    pairs = (
        f"{key} = {json.dumps(value, ensure_ascii=False)}"
        for key, value in given.items()
        if value is not None
    )
    return f"metrics = [{{ {', '.join(pairs)} }}]"


def about_alignment(
    saves: Saves, source: ScoreSource, track: Track, name: str, possible: Sequence[Alignment]
) -> str:
    index = max(0, len(saves.all) - 2)
    save = saves.all[index].checkpoint.name
    readings = []
    for alignment in possible:
        if (number := saves.numberings[alignment.number].numbers[index]) is None:
            continue
        column = track.column_name(alignment.counter) if len(track.key.counters) > 1 else None
        # With a scale, the table goes by the number in the name and by nothing that the checkpoint stores.
        is_named = alignment.number.startswith("name:") and (len(possible) > 1 or alignment.scale != 1)
        has_rivals = any(each.number != alignment.number or each.scale != 1 for each in possible)
        scale = alignment.scale if is_named and has_rivals else None
        line = table(
            saves,
            source,
            offset=alignment.offset,
            scale=scale and _plain(scale),
            **({"step": column} if column else {}),
        )
        readings.append(
            f"if it is the row with {alignment.counter} {_plain(alignment.row(number))}, put `{line}`"
        )
    start = f"cannot tell which row of {source.title} holds {name} of {save}"
    if readings:
        return f"{start}: {'; '.join(readings)} {WHERE}"
    return (
        f"{start}: their numbers do not match. If some rows do measure these saves, put "
        f"`{table(saves, source)}` {WHERE}, "
        "and add the offset and the scale for which row = (number in the name - offset) * scale"
    )


def _plain(number: float) -> float:
    return int(number) if number == int(number) else number


def about_owner(saves: Saves, source: ScoreSource) -> str:
    return (
        f"{source.title} does not say which of the trainings in this directory it measures: "
        f"if it is that of {saves.all[0].checkpoint.name}, put `{table(saves, source)}` {WHERE}"
    )


def about_disagreement(
    saves: Saves, one: ScoreSource, other: ScoreSource | None, name: str, save: str
) -> str:
    if other and other.is_of_evaluation and not one.is_of_evaluation:
        one, other = other, one
    second = other.title if other else "the log that was read before"
    start = f"{one.title} and {second} disagree on {name} of {save}"
    return f"{start}, so neither is used: if {one.title} is the right one, put `{table(saves, one)}` {WHERE}"


def about_alternatives(source: ScoreSource, name: str, names: Sequence[str], usable: Collection[str]) -> str:
    start = f"{name} stands for more than one thing in {source.title}"
    if unplaced := [each for each in names if each not in usable]:
        others = " or ".join(each for each in names if each in usable)
        return (
            f"{start}, and nothing shows at which step each {unplaced[0]} was measured. Print the step "
            f"on its line, or rank by {others} if that is what you mean"
        )
    return f"{start}: rank by {' or '.join(names[:8])}"


def about_unclear(match: Match, name: str, saves: Sequence[str]) -> str:
    unclear = next(iter(match.unclear.values()))
    start = f"{match.source.title} has no one {name} for {listed(saves, 3)}"
    if unclear.text:
        return f"{start}: {unclear.text!r} {AMBIGUOUS}"
    if match.alignment.counter == LABEL:
        return f"{start}: the rows that name it disagree, or have a number that {AMBIGUOUS}"
    return (
        f"{start}, but {unclear.first:.6g} and {unclear.last:.6g}: rank by first/{name} or last/{name}, "
        f"or by mean/{name} if they are parts of one score"
    )
