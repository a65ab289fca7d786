"""Whether the times of a run's files are those of its training, or those of a copy."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from ckptd.model.sighting import Arrival, History

# A copy goes on steadily. It has ended after this pause, or after one far longer than its earlier ones.
_LONGEST_PAUSE = 6 * 3600.0
_SHORTEST_PAUSE, _PAUSE_FACTOR = 5.0, 20
# No trainer starts again and saves as soon as this, or as fast as a disk copies.
_INSTANT, _COPY_BYTES_A_SECOND = 0.5, 100e6
# Files in no order count as a copy only if none took this much longer than that.
_SLOWEST_COPY = 600.0


def are_times_believed(histories: Iterable[History]) -> bool:
    """False if the latest saves came in an order in which no training saves, or faster than one does."""
    for arrivals in (each.arrivals for each in histories if len(each.arrivals) > 1):
        copied = sum(len(stretch) for stretch, is_copy in stretches(arrivals) if is_copy)
        if 2 * max(copied, sum(_is_fast(*pair) for pair in pairwise(arrivals))) >= len(arrivals):
            return False
    return True


def _is_fast(earlier: Arrival, later: Arrival) -> bool:
    return later.time - earlier.time < max(_INSTANT, later.size / _COPY_BYTES_A_SECOND)


def stretches(arrivals: Sequence[Arrival]) -> Iterator[tuple[Sequence[Arrival], bool]]:
    """The arrivals in pieces, and for each whether it is a copy. A training may follow a copy at once."""
    for stretch in _without_pauses(arrivals):
        falls = any(later.step < earlier.step for earlier, later in pairwise(stretch))
        copied = max(_copied_by_name(stretch), _copied_in_no_order(stretch)) if falls else 0
        if copied:
            yield stretch[:copied], True
        yield stretch[copied:], False


def _without_pauses(arrivals: Sequence[Arrival]) -> Iterator[Sequence[Arrival]]:
    """Splits wherever a copy cannot have gone on: at a pause, or where a name is written again."""
    start, longest = 0, 0.0
    names = {arrivals[0].name}
    for index, (earlier, later) in enumerate(pairwise(arrivals), 1):
        gap = later.time - earlier.time
        usual = max(_SHORTEST_PAUSE, _PAUSE_FACTOR * longest) if len(names) > 2 else _LONGEST_PAUSE
        if later.name in names or gap > min(usual, _LONGEST_PAUSE):
            yield arrivals[start:index]
            start, longest, names = index, 0.0, set()
        else:
            longest = max(longest, gap)
        names.add(later.name)
    yield arrivals[start:]


def _copied_in_no_order(stretch: Sequence[Arrival]) -> int:
    """How many of the first arrivals fall twice or more, and more often than they rise as a training does."""
    # A job that crashes twice falls twice too, but takes longer over it than any copy of such a file.
    pairs = enumerate(pairwise(stretch), 1)
    slow = (
        index
        for index, (earlier, later) in pairs
        if later.time - earlier.time > _SLOWEST_COPY + later.size / _COPY_BYTES_A_SECOND
    )
    steps = [each.step for each in stretch[: next(slow, None)]]
    following = dict(pairwise(sorted(set(steps))))
    rises = [later - earlier for earlier, later in pairwise(steps)]
    falls = orderly = length = highest = 0
    for index, rise in enumerate(rises):
        highest = max(highest, steps[index])
        if rise < 0:
            falls += 1
            length = index + 2 if falls >= 2 and falls > orderly else length
        else:
            is_even = rise in (*rises[max(index - 1, 0) : index], *rises[index + 1 : index + 2])
            orderly += is_even or following.get(steps[index]) == steps[index + 1]
            length += length == index + 1 and steps[index + 1] < highest
    return 0 if length and _are_two_trainings(steps[:length]) else length


def _are_two_trainings(steps: Sequence[int]) -> bool:
    """Whether the steps are two rising sequences, far apart, as in 50, 1, 51, 2."""
    *others, (widest, border) = sorted((high - low, high) for low, high in pairwise(sorted(steps)))
    sides = ([step for step in steps if step < border], [step for step in steps if step >= border])
    return widest > 2 * others[-1][0] and all(len(side) > 1 and side == sorted(side) for side in sides)


def _copied_by_name(stretch: Sequence[Arrival]) -> int:
    """How many of the first arrivals came in a shell's order, where 10 is before 2, and not by chance."""
    # The directories of a requeued job are in order whatever its steps are.
    names = [
        base if str(each.step) in (base := each.name.rpartition("/")[2]) else each.name for each in stretch
    ]
    # Most locales pass over punctuation, and so put 10 before 1. So does many a restart.
    local = [re.sub(r"[\W_]", "", name) for name in names]
    length = 0
    for keys in (names, local):
        end = next(
            (index for index, (first, second) in enumerate(pairwise(keys), 1) if first >= second), None
        )
        arrivals = stretch[:end]
        falls = [
            index for index, (first, second) in enumerate(pairwise(arrivals), 1) if second.step < first.step
        ]
        if not falls:
            continue
        before, lower = arrivals[falls[0] - 1], arrivals[falls[0]]
        # In 1, 10, 11, 2 the first files skip those that come later.
        skips = len(falls) > 1 or arrivals[0].step < lower.step
        # A restart may give 1000, 1500, 500, but not at a copy's speed, and hardly 1000, 200, 400, 600, 800.
        is_fast = _is_fast(before, lower)
        are_several = keys is names and lower is not arrivals[-1]
        if skips or ((is_fast or are_several) and _are_all_of_a_training(arrivals)):
            length = max(length, len(arrivals))
    return length


def _are_all_of_a_training(arrivals: Sequence[Arrival]) -> bool:
    """Whether the steps are evenly spaced. The last save may have come early."""
    steps = sorted(each.step for each in arrivals)
    pace, *others = (high - low for low, high in pairwise(steps))
    return pace in (steps[0], *others[:1]) and set(others[:-1]) <= {pace} and max(others, default=0) <= pace
