"""Finds series whose names alone do not show one, such as `agent_16.pt`, `CP0.pth` or `net_acc0.91.pt`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise

from ckptd.discovery.names.sorting import stepless_key
from ckptd.discovery.names.table import Family, Numbered
from ckptd.discovery.numbers import Role, is_evenly_spaced, is_unbroken
from ckptd.discovery.series.entries import Entry, Kind
from ckptd.discovery.series.reader import Reader
from ckptd.discovery.series.structure import Reading
from ckptd.model.sighting import Sighting
from ckptd.model.vocabulary import TENSOR_SUFFIXES, is_alias, is_average, suffix_of
from ckptd.scores.clues import ORDER

# A family is judged by this many of its members, so that a million feature files cost no more than eight.
SAMPLE = 8
_MAX_TRIED = 32
# Three scores often rise by chance, and no training sets more records than this.
_FEWEST_RECORDS, _MOST_RECORDS = 4, 2000


def counts_progress(steps: Sequence[int], stored: Sequence[Mapping[str, int]]) -> bool:
    """Whether a counter in the saves keeps pace with the number in their names. Five seeds' epochs do not."""
    for unit in {unit for each in stored for unit in each}:
        pairs = sorted({(step, each[unit]) for step, each in zip(steps, stored, strict=True) if unit in each})
        if len(pairs) < 2 or not all(a < b and x < y for (a, x), (b, y) in pairwise(pairs)):
            continue
        (first, low), (last, high) = pairs[0], pairs[-1]
        is_line = all(
            (value - low) * (last - first) == (high - low) * (step - first) for step, value in pairs
        )
        # Any two points lie on a line, so theirs must also begin where the training did.
        from_start = abs(low - first) <= 1 and high - low == last - first
        from_start |= any(low * (last + start) == high * (first + start) for start in (0, 1))
        if is_line and (from_start or len(pairs) > 2):
            return True
    return False


def worth_comparing(
    possible: Iterable[Family], reader: Reader, entries: Mapping[str, Entry], known: Collection[str]
) -> Iterator[Family]:
    """Of the ways to read some names, the best for each name. Their weights are still to be compared."""
    ranked = []
    likely = [each for each in possible if len(each.members) > 1 or each.key in known]
    for family in islice(sorted(likely, key=lambda each: each.key not in known), _MAX_TRIED):
        members = sorted(family.members, key=lambda each: each.step)
        items = ((each.step, reader.read(entries[each.name])) for each in members[-SAMPLE:])
        readings = {
            step: item.reading for step, item in items if item and item.reading.inspection.has_weights
        }
        if rank := (3 if family.key in known else _evidence(family, readings)):
            ranked.append((rank, family))
    taken: set[str] = set()
    for _, family in sorted(ranked, key=lambda each: -each[0]):
        if taken.isdisjoint(names := [each.name for each in family.members]):
            taken.update(names)
            yield family


def _evidence(family: Family, readings: Mapping[int, Reading]) -> int:
    """2 if a stored counter fits the numbers, 1 if a log or the weights may yet show a series, or else 0."""
    steps, stored = list(readings), [each.counters for each in readings.values()]
    is_in_order = all(one.mtime_ns <= next_.mtime_ns for one, next_ in pairwise(readings.values()))
    if family.role is Role.FIXED and len(steps) > 1 and is_unbroken(steps):
        # `task_1.pt` to `task_5.pt` store steps that rise evenly too, and a log may have five epochs.
        stored = [
            {unit: n for unit, n in each.items() if abs(n - step) <= 1}
            for step, each in zip(steps, stored, strict=True)
        ]
        return 2 * (len(steps) > 2 and all(stored) and counts_progress(steps, stored))
    if family.is_guessed and (len(steps) < 3 or not (is_in_order or family.role is Role.FIXED)):
        return 0
    if counts_progress(steps, stored):
        return 2
    may_fit_a_log = is_evenly_spaced(steps) or family.members[0].place is not None
    return len(steps) > 2 and (may_fit_a_log or not family.needs_counter)


def without_steps(
    reader: Reader, entries: Mapping[str, Entry], known: Collection[str], before: Mapping[str, Sighting]
) -> Iterator[Family]:
    """Series whose names have a date, a score or nothing, as Lightning's `foo.ckpt` and `foo-v1.ckpt`."""
    alike: defaultdict[tuple[str, bool], dict[str, list[float]]] = defaultdict(dict)
    for name, entry in entries.items():
        if entry.kind is not Kind.DIRECTORY and not is_average(name):
            key, scores = stepless_key(name)
            if "*" in key and (
                name.endswith(TENSOR_SUFFIXES)
                or (scores and (entry.kind is Kind.BUNDLE or not suffix_of(name)))
            ):
                alike[key, bool(scores)][name] = scores
    for (key, has_score), scores_of in alike.items():
        its, is_known = {name: entries[name] for name in scores_of}, key in known
        family = _by_stored_step(reader, key, its, has_score=has_score, is_known=is_known)
        if has_score and not family:
            family = _by_records(reader, key, its, scores_of, before, is_known=is_known)
        if family:
            yield family


def _by_stored_step(
    reader: Reader, key: str, entries: Mapping[str, Entry], *, has_score: bool, is_known: bool
) -> Family | None:
    """Separate trainings leave such names too, so the stored steps must rise with time.

    They must rise evenly, unless a score shows that a save was made only when it improved.
    """
    if (len(entries) < 3 and not is_known) or (is_alias(key) and not has_score):
        return None
    items = map(reader.read, islice(entries.values(), SAMPLE))
    # A trainer that ckptd knows looks after its own best saves.
    if not any(
        each and each.reading.counters and not (each.reading.trainer and is_alias(key)) for each in items
    ):
        return None
    readings = {name: item.reading for name, entry in entries.items() if (item := reader.read(entry))}
    unit = "step" if any("step" in each.counters for each in readings.values()) else "epoch"
    saves = sorted(
        (each.mtime_ns, each.counters[unit], name) for name, each in readings.items() if unit in each.counters
    )
    rises = [later[1] - earlier[1] for earlier, later in pairwise(saves)]
    is_shown = len(rises) > 1 and min(rises) > 0 and (has_score or len(set(rises)) == 1)
    if not (saves and (is_known or is_shown)):
        return None
    members = [Numbered(name, step, {}) for _, step, name in saves]
    return Family(key=key, members=members, role=Role.COUNT, is_guessed=True, is_candidate=has_score)


def _by_records(
    reader: Reader,
    key: str,
    entries: Mapping[str, Entry],
    scores: Mapping[str, list[float]],
    before: Mapping[str, Sighting],
    *,
    is_known: bool,
) -> Family | None:
    """Each name has a better score than the one before it. They count 1, 2, 3."""
    if not (_FEWEST_RECORDS <= len(entries) <= _MOST_RECORDS or is_known):
        return None
    seen = {name: before[entry.name] for name, entry in entries.items() if entry.name in before}
    items = ((name, reader.read(entry)) for name, entry in entries.items() if name not in seen)
    new = sorted((item.reading.mtime_ns, name) for name, item in items if item)
    steps = {name: each.ordinal for name, each in seen.items() if each.fingerprint}
    unseen = [*(name for name in seen if name not in steps), *(name for _, name in new)]
    steps |= {name: step for step, name in enumerate(unseen, 1 + max(steps.values(), default=0))}
    columns = zip(*(scores[name] for name in sorted(steps, key=steps.__getitem__)), strict=False)
    if not (is_known or any([*each] in (sorted({*each}), sorted({*each})[::-1]) for each in columns)):
        return None
    members = [Numbered(name, step, {ORDER: step}) for name, step in steps.items()]
    return Family(
        key=key, members=members, role=Role.BARE, is_guessed=True, is_candidate=True, needs_counter=True
    )
