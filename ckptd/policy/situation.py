"""What the stages of a plan start from."""

from msgspec import Struct

from ckptd.config.policy import Keep, Policy
from ckptd.model.activity import Activity
from ckptd.model.context import Context
from ckptd.model.run import Run
from ckptd.policy.activity import activity_of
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
    activity: Activity

    @property
    def current(self) -> list[CheckedSeries]:
        """The series that no rewind has left behind."""
        return [checked for checked in self.series if not checked.series.superseded]


def situation_of(run: Run, context: Context, policy: Policy, now: float) -> Situation:
    # A diverged checkpoint that was folded in could never be taken out again.
    folds = any(average.running for average in policy.average or ())
    level = "weights" if folds and policy.verify == "structure" else policy.verify
    return Situation(
        run=run,
        context=context,
        policy=policy,
        now=now,
        series=[
            checked_series(run, each, context.facts, level, now) for each in run.series if each.checkpoints
        ],
        keep=policy.keep,
        activity=activity_of(run, policy, now),
    )
