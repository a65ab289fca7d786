"""The one rule for rewinds: a lower step that was written later is a restart.

The exception is an order in which no training saves. Such files were copied, and count in step order.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from ckptd.model.run import Checkpoint, State
from ckptd.model.sighting import Arrival, History, Rewind, Sighting

ARRIVALS_REMEMBERED = 64
REWINDS_REMEMBERED = 16

# A copy goes on steadily. It has ended after this pause, or after one far longer than its earlier ones.
_LONGEST_PAUSE = 6 * 3600.0
_SHORTEST_PAUSE, _PAUSE_FACTOR = 5.0, 20
# No trainer starts again and saves as soon as this, or as fast as a disk copies.
_INSTANT, _COPY_BYTES_A_SECOND = 0.5, 100e6
# Files in no order count as a copy only if none took this much longer than that.
_SLOWEST_COPY = 600.0


class _Turn(NamedTuple):
    """A save that does not go on from the one before it."""

    time: float
    step: int
    # The live saves from this step up are left behind.
    leaves_from: int
    # If it goes on from saves that an earlier turn left behind, the time of that turn.
    resumes: float = 0.0
    is_lower: bool = True


def follow(
    history: History,
    new: Sequence[Arrival],
    checkpoints: Sequence[Checkpoint],
    sightings: dict[str, Sighting],
) -> History:
    """Take in the new arrivals of a series, and mark in `sightings` the saves that are left behind."""
    readable = [each for each in checkpoints if each.state is not State.UNREADABLE]

    def revive(when: float) -> None:
        for each in readable:
            if sightings[each.name].superseded_at == when:
                sightings[each.name] = replace(sightings[each.name], superseded_at=0.0)

    def leave(rewind: Rewind) -> None:
        for each in readable:
            if rewind.leaves(each.step, each.time) and not sightings[each.name].superseded_at:
                sightings[each.name] = replace(sightings[each.name], superseded_at=rewind.time)

    # A checkpoint that is back from the trash has missed the rewinds since its removal.
    for rewind in history.rewinds:
        leave(rewind)
    if not new:
        return history
    arrivals = sorted((*history.arrivals, *new), key=lambda each: (each.time, each.step))
    since = min(each.time for each in new)
    rewinds = {each.time: each for each in history.rewinds}
    ordered: list[Arrival] = []
    for stretch, is_copy in _stretches(arrivals):
        ordered += in_step_order(stretch) if is_copy else stretch
        # The first files of a copy that is still under way may have looked like a restart.
        for later in stretch[1:] if is_copy and stretch[-1].time >= since else ():
            if later.time > stretch[0].time:
                rewinds.pop(later.time, None)
                if later.time < since:
                    revive(later.time)
    for turn in _turns(ordered):
        if turn.time >= since:
            leave(Rewind(turn.leaves_from, turn.time))
            if turn.resumes:
                rewinds.pop(turn.resumes, None)
                revive(turn.resumes)
            if turn.is_lower:
                rewinds[turn.time] = Rewind(turn.step, turn.time)
    latest = [rewinds[when] for when in sorted(rewinds)[-REWINDS_REMEMBERED:]]
    return History(tuple(arrivals[-ARRIVALS_REMEMBERED:]), tuple(latest))


def in_step_order(arrivals: Sequence[Arrival]) -> list[Arrival]:
    """The same saves and the same times, paired as a training would have paired them."""
    by_step, times = sorted(arrivals, key=lambda each: each.step), sorted(each.time for each in arrivals)
    return [replace(each, time=time) for each, time in zip(by_step, times, strict=True)]


def _turns(arrivals: Sequence[Arrival]) -> Iterator[_Turn]:
    # The steps since the last turn, and those between the last two.
    line: list[int] = []
    left: list[int] = []
    last = _Turn(0.0, 0, 0)
    for arrival in arrivals:
        step = arrival.step
        if left and _goes_on_from(left, line, step):
            last = _Turn(arrival.time, step, last.leaves_from, last.time, step < line[-1])
        elif line and step < line[-1]:
            last = _Turn(arrival.time, step, step)
        else:
            line.append(step)
            continue
        yield last
        left, line = line, [step]


def _goes_on_from(left: Sequence[int], line: Sequence[int], step: int) -> bool:
    """Whether a save jumps to just after the saves that were left: two trainings share the directory."""
    rise = step - left[-1]
    paces = [rise]
    paces += [line[-1] - line[-2]] if len(line) > 1 else []
    paces += [left[-1] - left[-2]] if len(left) > 2 and left[-1] - left[-2] == left[-2] - left[-3] else []
    are_apart = line[-1] < left[-1] or step < line[0]
    return rise > 0 and are_apart and abs(step - line[-1]) > 2 * max(paces)


def _stretches(arrivals: Sequence[Arrival]) -> Iterator[tuple[Sequence[Arrival], bool]]:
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
        is_fast = lower.time - before.time < max(_INSTANT, lower.size / _COPY_BYTES_A_SECOND)
        are_several = keys is names and lower is not arrivals[-1]
        if skips or ((is_fast or are_several) and _are_all_of_a_training(arrivals)):
            length = max(length, len(arrivals))
    return length


def _are_all_of_a_training(arrivals: Sequence[Arrival]) -> bool:
    """Whether the steps are evenly spaced. The last save may have come early."""
    steps = sorted(each.step for each in arrivals)
    pace, *others = (high - low for low, high in pairwise(steps))
    return pace in (steps[0], *others[:1]) and set(others[:-1]) <= {pace} and max(others, default=0) <= pace
