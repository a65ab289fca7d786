"""Whether a run is live, stalled or ended."""

from collections.abc import Sequence

from ckptd.config.policy import Policy
from ckptd.model.activity import Activity, Sign
from ckptd.model.run import Checkpoint, Run, State


def activity_of(run: Run, policy: Policy, now: float) -> Activity:
    saves = [*run.checkpoints, *(each for each in run.loose if each.name == policy.capture)]
    if not saves:
        return Activity(newest=max((each.time for each in run.loose), default=0.0))
    newest = max(each.time for each in saves)
    idle_at = None if policy.done.idle_for is None else newest + policy.done.idle_for
    signs: dict[Sign, bool] = {
        "marker": run.marker_time is not None and run.marker_time >= newest,
        "trainer": run.has_recorded_end,
        "idle_for": idle_at is not None and now >= idle_at,
    }
    is_saving = any(each.state is State.CHANGING for each in saves)
    ends = [series.checkpoints[-2:] for series in run.series if series.checkpoints and not series.superseded]
    pair: Sequence[Checkpoint] = max(ends, key=lambda pair: pair[-1].time, default=())
    return Activity(
        newest=newest,
        ended_by=frozenset(sign for sign, holds in signs.items() if holds and not is_saving),
        idle_at=idle_at,
        last=pair[-1] if pair else None,
        gap=_gap_between(*pair) if len(pair) == 2 else None,
    )


def _gap_between(earlier: Checkpoint, later: Checkpoint) -> float:
    """The time from one save to the next. Those in between may have been removed."""
    return (later.time - earlier.time) / max(1, later.ordinal - earlier.ordinal)
