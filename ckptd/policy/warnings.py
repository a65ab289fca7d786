"""What a user should hear about a run."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches

from ckptd.config.policy import Keep, Policy
from ckptd.model.context import Context
from ckptd.model.metric import Metric
from ckptd.model.run import Run, State
from ckptd.model.stored import Failure
from ckptd.model.text import counted, listed
from ckptd.policy.averages import Planned
from ckptd.policy.health import CheckedSeries


def about_series(
    checked: CheckedSeries, metrics: Sequence[Metric], context: Context, policy: Policy
) -> Iterator[str]:
    series = checked.series
    for checkpoint in series.checkpoints:
        if checkpoint.state in (State.INCOMPLETE, State.UNREADABLE):
            detail = f" ({checkpoint.problem})" if checkpoint.problem else ""
            yield f"{checkpoint.name} is {checkpoint.state}{detail}: it stays, and counts for nothing"
    for name, damage in checked.damaged.items():
        yield f"{name} is damaged ({damage}): it stays, and counts for nothing"
    if checked.diverged and not checked.usable:
        yield f"{series.key} has no healthy checkpoint, so nothing goes"
    healths = (context.facts.health.get(each.stamp) for each in checked.usable)
    if unread := next((health.unread for health in healths if health and health.unread), ""):
        yield f"{series.key} is verified by structure only: {unread}"
    found = sorted({name for each in series.checkpoints for name in each.metrics})
    for metric in metrics if checked.usable and not series.superseded and not policy.evaluate else ():
        if all(metric.score(each.metrics) is None for each in series.checkpoints):
            close = get_close_matches(metric.name, found, n=1)
            yield (
                f"no checkpoint named like {series.key} has a score for {metric.name}, so nothing goes. "
                + (f"Did you mean {close[0]}? " if close else "")
                + (f"Metrics found: {listed(found, 40)}" if found else "No metrics were found")
            )


def about_divergence(key: str, step: int) -> str:
    return f"{key} DIVERGED at step {step}: its weights hold NaN or infinity. The healthy checkpoints stay"


def about_rotation(
    run: Run,
    all_series: Sequence[CheckedSeries],
    keep: Keep,
    averages: Sequence[Planned],
    context: Context,
    policy: Policy,
) -> Iterator[str]:
    """Name the trainer's setting when its own rotation takes what a rule or an average needs."""
    if not context.facts.rotated or not run.rotation_setting:
        return
    starved = [
        f"the average {each.plan.name}"
        for each in averages
        if not policy.hold and (each.average.ranked or len(each.plan.inputs) < (each.average.count or 0))
    ]
    left = min((len(each.usable) for each in all_series if not each.series.superseded), default=0)
    if keep.has_rule and ((keep.best_by and not policy.hold) or keep.every or left < keep.newest_places):
        starved.insert(0, "the rules")
    if starved:
        yield (
            f"{run.trainer} seems to delete its own checkpoints, which starves "
            f"{' and '.join(dict.fromkeys(starved))}. "
            f"To stop that, change its setting: {run.rotation_setting}"
            + ("" if policy.hold else ". Or put hold = true in a ckptd.toml")
        )


def about_failures(failures: Mapping[str, Failure]) -> Iterator[str]:
    for label, failure in failures.items():
        if not failure.transient:
            yield f"the job {label} failed {counted(failure.count, 'time')}: {failure.error}"
