"""Whether the saves in a directory are of the training that was there before.

`history.Timeline.sight` says the same of one save.
"""

from collections.abc import Sequence

from ckptd.model.run import Run, State
from ckptd.model.sighting import History
from ckptd.model.stored import Facts

# A save that is at most this many gaps after another is the next one.
_NEXT_WITHIN = 1.5


def earlier_training_ended_at(run: Run, facts: Facts) -> float | None:
    """The time of the last save of an earlier training, in the scan that finds a new one in its place."""
    ended_at = max((each.time for one in facts.histories.values() for each in one.arrivals), default=None)
    saves = [each for each in run.checkpoints if each.state is State.COMPLETE and not each.held_only]
    if ended_at is None or not saves or any(each.time <= ended_at for each in saves):
        return None
    was_seen_empty = not any(each.fingerprint for each in facts.sightings.values())
    for series in run.series:
        earlier = [each.step for each in facts.histories.get(series.key, History()).arrivals[-2:]]
        steps = [each.step for each in series.checkpoints if each.time > ended_at]
        if (
            earlier
            and steps
            and _goes_on(earlier, steps, was_seen_empty=was_seen_empty, rotated=facts.rotated)
        ):
            return None
    return ended_at


def _goes_on(earlier: Sequence[int], steps: Sequence[int], *, was_seen_empty: bool, rotated: bool) -> bool:
    """A trainer that rotates replaces all its saves whenever ckptd looks away for long enough."""
    gaps = [abs(pair[1] - pair[0]) for pair in (earlier, steps) if len(pair) > 1] or [earlier[-1] or steps[0]]
    if 0 < steps[0] - earlier[-1] <= _NEXT_WITHIN * gaps[0]:
        return True
    is_first_save = steps[0] <= _NEXT_WITHIN * gaps[-1]
    return not (was_seen_empty or is_first_save) and (rotated or steps[0] > earlier[-1])
