"""Which model is best."""

import heapq
from collections.abc import Iterable
from contextlib import suppress

from ckptd.model.errors import UsageError
from ckptd.model.metric import Metric
from ckptd.model.run import Checkpoint
from ckptd.model.vocabulary import is_held_out


def ranked(checkpoints: Iterable[Checkpoint], metric: Metric) -> list[Checkpoint]:
    """Those with a finite score, best first. Of two equal scores the later ranks first.

    The trainer's scores give the order of those that it scored. One that only `evaluate` scored goes before
    such a checkpoint if `evaluate` scored that worse.
    """

    def place(checkpoint: Checkpoint, scores: dict[str, float]) -> tuple[object, ...]:
        score = metric.score(scores)
        if score is None:
            return ()
        return metric.badness(score), -checkpoint.step, -checkpoint.time, checkpoint.name

    scored = (each for each in checkpoints if metric.ranks(each.metrics))
    order = sorted(scored, key=lambda each: place(each, each.metrics))
    evaluated = [each for each in order if each.only_evaluated and metric.ranks(each.only_evaluated)]
    if not evaluated:
        return order
    others = [each for each in order if not metric.ranks(each.only_evaluated)]
    return list(heapq.merge(others, evaluated, key=lambda each: place(each, each.evaluated)))


def likely_metric(names: Iterable[str]) -> Metric | None:
    """One whose direction is known: from validation before training, and a loss before the rest."""
    order = sorted(set(names), key=lambda name: (not is_held_out(name), "loss" not in name, len(name), name))
    for name in order:
        with suppress(UsageError):
            return Metric.parse(name)
    return None
