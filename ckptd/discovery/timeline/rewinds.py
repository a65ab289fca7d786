"""The one rule for rewinds: a lower step that was written later is a restart.

The exception is an order in which no training saves. Such files were copied, and count in step order.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ckptd.discovery.timeline.copies import stretches
from ckptd.model.run import Checkpoint, State
from ckptd.model.sighting import Arrival, History, Rewind, Sighting

ARRIVALS_REMEMBERED = 64
REWINDS_REMEMBERED = 16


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
    for stretch, is_copy in stretches(arrivals):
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
