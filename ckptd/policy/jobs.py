"""The jobs other than averages that a plan needs."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ckptd.config.policy import Keep, Policy
from ckptd.model.context import Context
from ckptd.model.jobs import AnyJob, Archive, Capture, Evaluate, Evaluator, Slim, Verify
from ckptd.model.plan import Decision
from ckptd.model.run import Checkpoint, Run, State
from ckptd.policy.averages import evaluator_of
from ckptd.policy.health import CheckedSeries

# Short jobs let other runs have their turn, and bring the first results early.
MAX_VERIFIED_AT_ONCE = 16


def with_evaluations(run: Run, context: Context, evaluator: Evaluator | None) -> Run:
    """Fill the gaps in the trainer's scores with those of `evaluate`."""
    if evaluator is None:
        return run

    def scored(checkpoint: Checkpoint) -> Checkpoint:
        result = context.facts.evaluations.get(evaluator.key(checkpoint.identity))
        return (
            replace(checkpoint, metrics=evaluator.named(result) | checkpoint.metrics)
            if result
            else checkpoint
        )

    series = (replace(each, checkpoints=tuple(map(scored, each.checkpoints))) for each in run.series)
    return replace(run, series=tuple(series))


def _series_name(checked: CheckedSeries) -> str:
    series = checked.series
    return f"{series.key} up to step {series.checkpoints[-1].step}" if series.superseded else series.key


def verify(
    run: Run, checked: CheckedSeries, wanted: set[str], context: Context, policy: Policy
) -> Iterator[AnyJob]:
    full = policy.verify == "full"

    def is_read(checkpoint: Checkpoint) -> bool:
        health = context.facts.health.get(checkpoint.stamp)
        return health is not None and (health.full or bool(health.unread) or not full)

    inputs = [
        each for each in reversed(checked.usable) if each.name in wanted and each.name in checked.unverified
    ]
    if checked.start and checked.start not in inputs:
        inputs.insert(0, checked.start)
    if unread := tuple(each for each in inputs if not is_read(each))[:MAX_VERIFIED_AT_ONCE]:
        yield Verify(
            run=str(run.path),
            series=_series_name(checked),
            inputs=unread,
            weights_key=policy.weights_key,
            full=full,
        )


def unevaluated(checked: CheckedSeries, context: Context, policy: Policy) -> list[Checkpoint]:
    """The checkpoints that the trainer did not score, and `evaluate` has not either."""
    evaluator = evaluator_of(policy)
    if evaluator is None:
        return []
    metrics = policy.wanted_metrics
    return [
        each
        for each in checked.usable
        if evaluator.key(each.identity) not in context.facts.evaluations
        and (not metrics or any(metric.score(each.metrics) is None for metric in metrics))
    ]


def evaluate(
    run: Run, checked: CheckedSeries, checkpoints: Sequence[Checkpoint], policy: Policy
) -> Iterator[AnyJob]:
    if evaluator := evaluator_of(policy):
        for each in checkpoints:
            if each.name not in checked.unverified:
                # A job each, so that one that cannot be scored does not block the rest.
                yield Evaluate(run=str(run.path), name=each.name, inputs=(each,), evaluator=evaluator)


def capture(run: Run, context: Context, policy: Policy) -> Iterator[AnyJob]:
    for each in run.loose:
        last = context.facts.captured.get(each.name)
        is_new = last is None or each.stamp != last.stamp
        if each.name == policy.capture and each.state is State.COMPLETE and is_new:
            yield Capture(run=str(run.path), name=each.name, inputs=(each,), bytes=each.size)


def archive_path(keep: Keep, context: Context) -> str:
    return str(keep.archive_to / context.relative) if keep.archive_to else ""


def await_archive(decisions: Sequence[Decision], keep: Keep, context: Context) -> list[Decision]:
    return [
        replace(each, waits_for="archived")
        if keep.archive_to
        and each.remove
        and not each.waits_for
        and each.checkpoint.identity not in context.facts.archived
        else each
        for each in decisions
    ]


def archive(run: Run, decisions: Sequence[Decision], keep: Keep, context: Context) -> Iterator[AnyJob]:
    for each in decisions:
        if each.waits_for == "archived":
            checkpoint, destination = each.checkpoint, archive_path(keep, context)
            yield Archive(
                run=str(run.path), name=checkpoint.name, inputs=(checkpoint,), destination=destination
            )


def keeps_optimizer(checked: CheckedSeries, keep: Keep) -> list[Checkpoint]:
    """The newest checkpoints with optimizer state, down to the last of `optimizer_last` verified ones."""
    having = [each for each in checked.usable if each.optimizer_members or each.optimizer_inside]
    if keep.optimizer_last is None:
        return having
    whole = list(
        checked.only_verified().first(keep.optimizer_last, (each for each in having[::-1] if each.resumable))
    )
    return [each for each in having if len(whole) < keep.optimizer_last or each.step >= whole[-1].step]


def slim(run: Run, decisions: Sequence[Decision], policy: Policy) -> Iterator[AnyJob]:
    for each in decisions:
        checkpoint = each.checkpoint
        if each.slim and not checkpoint.optimizer_members:
            yield Slim(
                run=str(run.path),
                name=checkpoint.name,
                inputs=(checkpoint,),
                weights_key=policy.weights_key,
                bytes=checkpoint.weights_bytes,
            )
