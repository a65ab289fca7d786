"""The scores of `evaluate`. The trainer's may be on another scale, so the two are never compared."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from ckptd.config.policy import Policy
from ckptd.model.context import Context
from ckptd.model.jobs import Evaluator
from ckptd.model.metric import Metric
from ckptd.model.plan import Note
from ckptd.model.run import Checkpoint, Run
from ckptd.model.text import score_text
from ckptd.policy.averages import evaluator_of
from ckptd.policy.health import CheckedSeries, ranked
from ckptd.policy.situation import Situation

# Two measurements of one thing differ by less than this share, through rounding and the order of sums.
_SAME_SCALE = 0.01


def with_evaluations(run: Run, context: Context, policy: Policy) -> Run:
    """Add what `evaluate` said of each checkpoint. Without a command, the last one's scores stand."""
    evaluator, last = evaluator_of(policy), context.facts.evaluated_by
    if evaluator is None and last:
        evaluator = Evaluator(last.command, None, 0, last.metric)
    if evaluator is None or not context.facts.evaluations:
        return run

    def scored(checkpoint: Checkpoint) -> Checkpoint:
        if not (result := context.facts.evaluations.get(evaluator.key(checkpoint.identity))):
            return checkpoint
        named, known = evaluator.named(result), {name.casefold() for name in checkpoint.metrics}
        gaps = {name: score for name, score in named.items() if name.casefold() not in known}
        return replace(checkpoint, metrics=checkpoint.metrics | gaps, evaluated=named, only_evaluated=gaps)

    series = (replace(each, checkpoints=tuple(map(scored, each.checkpoints))) for each in run.series)
    return replace(run, series=tuple(series))


def _trainers_best(situation: Situation, checked: CheckedSeries, metric: Metric) -> list[Checkpoint]:
    """As many of the best by the trainer's scores as a rule or an average can want."""
    policy = situation.policy
    count = max(
        [policy.keep.max_save or 1, *(each.count or 0 for each in policy.average or () if each.ranked)]
    )
    scored = (each for each in checked.usable if metric.score(each.only_evaluated) is None)
    return list(checked.first(count, ranked(scored, metric)))


def not_yet_comparable(situation: Situation, checked: CheckedSeries, metric: Metric) -> list[Checkpoint]:
    """Those that only `evaluate` scored, while it has not scored the ones that they compete with."""
    waiting = [each for each in checked.usable if metric.score(each.only_evaluated) is not None]
    return (
        waiting
        if waiting and not all(each.evaluated for each in _trainers_best(situation, checked, metric))
        else []
    )


def unevaluated(situation: Situation, checked: CheckedSeries) -> list[Checkpoint]:
    """The checkpoints that nothing has scored, and those to be compared with what only `evaluate` scored."""
    if situation.policy.evaluate is None:
        return []
    metrics, outputs = situation.policy.wanted_metrics, situation.context.outputs.values()
    rivals: set[str] = set()
    for metric in metrics:
        if not_yet_comparable(situation, checked, metric):
            rivals |= {each.name for each in _trainers_best(situation, checked, metric)}
        elif any(metric.score(output.manifest.metrics) is not None for output in outputs):
            rivals |= {each.name for each in ranked(checked.usable, metric)[:1]}
    return [
        each
        for each in checked.usable
        if not each.evaluated
        and (
            not metrics
            or each.name in rivals
            or any(metric.score(each.metrics) is None for metric in metrics)
        )
    ]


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
