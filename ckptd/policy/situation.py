"""What the stages of a plan start from."""

from msgspec import Struct

from ckptd.config.policy import Keep, Policy
from ckptd.model.context import Context
from ckptd.model.run import Run, State
from ckptd.policy.health import CheckedSeries, checked_series


class Situation(Struct, frozen=True, kw_only=True):
    run: Run
    context: Context
    policy: Policy
    now: float
    # The series that have checkpoints, with what is known of their health.
    series: list[CheckedSeries]
    # The rules in force: `policy.keep`, or the done run's once its averages are frozen.
    keep: Keep
    # The time of the newest save, whether the run is done, and when idleness would make it so.
    newest: float
    done: bool
    done_if_idle_at: float | None

    @property
    def current(self) -> list[CheckedSeries]:
        """The series that no rewind has left behind."""
        return [checked for checked in self.series if not checked.series.superseded]


def situation_of(run: Run, context: Context, policy: Policy, now: float) -> Situation:
    # A diverged checkpoint that was folded in could never be taken out again.
    folds = any(average.running for average in policy.average or ())
    level = "weights" if folds and policy.verify == "structure" else policy.verify
    saves = [*run.checkpoints, *(each for each in run.loose if each.name == policy.capture)]
    newest = max((each.time for each in saves), default=0.0)
    idle_at = newest + policy.done.idle_for if saves and policy.done.idle_for is not None else None
    marked = bool(saves) and run.marker_time is not None and run.marker_time >= newest
    saving = any(each.state is State.CHANGING for each in saves)
    return Situation(
        run=run,
        context=context,
        policy=policy,
        now=now,
        series=[
            checked_series(run, each, context.facts, level, now) for each in run.series if each.checkpoints
        ],
        keep=policy.keep,
        newest=newest,
        done=not saving and (marked or (idle_at is not None and now >= idle_at)),
        done_if_idle_at=idle_at,
    )
