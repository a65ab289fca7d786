"""The scores of `evaluate`. The trainer's may be on another scale, so the two are never compared."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

from msgspec.structs import replace

from ckptd.config.policy import Keep, Policy
from ckptd.model.context import Context
from ckptd.model.jobs import EvaluateAverage
from ckptd.model.metric import Metric
from ckptd.model.plan import Note, Reason
from ckptd.model.run import Checkpoint, Run, Series
from ckptd.model.text import score_text
from ckptd.policy.averages.planning import Planned, evaluator_of
from ckptd.policy.evaluations.commands import Commands
from ckptd.policy.health import CheckedSeries
from ckptd.policy.ranking import best_evaluated, needs_evaluate, on_trainers_scale, orders, ranked
from ckptd.policy.situation import Situation

# Two measurements of one thing differ by less than this share, through rounding and the order of sums.
_SAME_SCALE = 0.01
Value = TypeVar("Value")


def with_evaluations(run: Run, context: Context, policy: Policy) -> Run:
    """Add what `evaluate` and `ckptd eval` said of each checkpoint."""
    if not (context.facts.evaluations or policy.evaluate):
        return run
    commands = Commands(run, context, policy)

    def looked_up(checkpoint: Checkpoint) -> Checkpoint:
        found = scored(checkpoint, commands.scores(lambda evaluator: evaluator.key(checkpoint.identity)))
        return replace(found, goes_by_evaluate=True) if context.facts.goes_by_evaluate else found

    respelled = (_without_spellings(each, commands) for each in run.series)
    series = (replace(each, checkpoints=tuple(map(looked_up, each.checkpoints))) for each in respelled)
    return replace(run, series=tuple(series))


def _without_spellings(series: Series, commands: Commands) -> Series:
    """The trainer's `eval_loss` stands for `val_loss` only where no command gives that very name."""
    if not (given := {name for name in series.spellings if commands.source_of(Metric(name, False))}):
        return series

    def without(table: dict[str, Value]) -> dict[str, Value]:
        return {name: each for name, each in table.items() if name not in given}

    checkpoints = (
        replace(each, metrics=without(each.metrics), readings=without(each.readings))
        for each in series.checkpoints
    )
    logged_best = {
        name: each for name, each in series.logged_best.items() if name.rpartition(":")[0] not in given
    }
    return replace(
        series, checkpoints=tuple(checkpoints), spellings=without(series.spellings), logged_best=logged_best
    )


def scored(checkpoint: Checkpoint, evaluated: dict[str, float]) -> Checkpoint:
    """These scores fill only the gaps in the trainer's."""
    if not evaluated:
        return checkpoint
    known = {name.casefold() for name in checkpoint.metrics.keys() - checkpoint.only_evaluated.keys()}
    gaps = {name: score for name, score in evaluated.items() if name.casefold() not in known}
    return replace(checkpoint, metrics=checkpoint.metrics | gaps, evaluated=evaluated, only_evaluated=gaps)


def _trainers_best(situation: Situation, checked: CheckedSeries, metric: Metric) -> list[Checkpoint]:
    """As many of the best by the trainer's scores as a rule or an average can want."""
    policy = situation.policy
    count = max(
        [policy.keep.max_save or 1, *(each.count or 0 for each in policy.average or () if each.ranked)]
    )
    return list(checked.first(count, ranked(on_trainers_scale(checked.usable, metric), metric)))


def not_yet_comparable(situation: Situation, checked: CheckedSeries, metric: Metric) -> list[Checkpoint]:
    """Those that only `evaluate` scored, while it has not scored the ones that they compete with."""
    waiting = [each for each in checked.usable if metric.score(each.only_evaluated) is not None]
    rivals = _trainers_best(situation, checked, metric) if waiting else []
    return waiting if any(metric.score(each.evaluated) is None for each in rivals) else []


def winners(situation: Situation, checked: CheckedSeries, keep: Keep) -> Iterator[tuple[Checkpoint, Reason]]:
    """What `ckptd eval` has called the best stays, even where the rules go by the trainer's scores."""
    for metric in () if situation.policy.evaluate else keep.metrics:
        for each in best_evaluated(checked.usable, metric):
            if not any(each in order[:1] for order in orders(checked.usable, metric)):
                yield each, Reason("best", "best {subject} by `ckptd eval`", metric.name)


def unevaluated(situation: Situation, checked: CheckedSeries) -> list[Checkpoint]:
    """The checkpoints that nothing has scored, and those to be compared with what only `evaluate` scored."""
    if (evaluator := evaluator_of(situation.policy, situation.context)) is None:
        return []
    metrics, outputs = situation.policy.wanted_metrics, situation.context.outputs.values()
    rivals: set[str] = set()
    for metric in metrics:
        if needs_evaluate(checked.usable, metric):
            # The newest stays too, and one scale has to cover all that stay.
            rivals |= {
                each.name for each in (*_trainers_best(situation, checked, metric), checked.usable[-1])
            }
        elif any(metric.score(output.manifest.metrics) is not None for output in outputs):
            rivals |= {each.name for each in ranked(checked.usable, metric)[:1]}
    return [
        each
        for each in checked.usable
        if evaluator.key(each.identity) not in situation.context.facts.evaluations
        and (
            not metrics
            or each.name in rivals
            or any(metric.score(each.metrics) is None for metric in metrics)
        )
    ]


def of_averages(situation: Situation, averages: Sequence[Planned]) -> Iterator[EvaluateAverage]:
    """The jobs that score published averages. An average never waits for its score."""
    if (evaluator := evaluator_of(situation.policy, situation.context)) is None:
        return
    for each in averages:
        plan, published = each.plan, situation.context.outputs.get(each.plan.output)
        if published is None or not published.intact or published.manifest.evaluated is None:
            continue
        # It is about to be made anew under other settings, unless the run's end has frozen it.
        if each.job and each.job.settings != published.manifest.settings and not situation.activity.is_done:
            continue
        if evaluator.key_of_published(published.manifest) != published.manifest.evaluated:
            yield EvaluateAverage(
                run=str(situation.run.path),
                series=plan.series,
                name=plan.name,
                inputs=(),
                output=str(plan.output),
                stamp=published.manifest.output,
                evaluator=evaluator,
            )


def notes(run: Run, metrics: list[Metric]) -> Iterator[Note]:
    for metric in metrics:
        for each in run.checkpoints:
            own, other = metric.score(each.evaluated), metric.score(each.metrics)
            if own is None or other is None or not math.isfinite(own + other):
                continue
            if not math.isclose(own, other, rel_tol=_SAME_SCALE):
                text = (
                    f"the trainer and evaluate measure {metric.name} on scales that differ "
                    f"({score_text(other)} and "
                    f"{score_text(own)} for {each.name}), so each score is compared only with its own kind"
                )
                yield Note(text, topic=f"scales of {metric.name}")
                break
