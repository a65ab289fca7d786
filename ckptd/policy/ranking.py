"""Which model is best."""

import heapq
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import takewhile

from msgspec.structs import replace

from ckptd.model.errors import UsageError
from ckptd.model.metric import Metric
from ckptd.model.run import Checkpoint
from ckptd.model.vocabulary import is_held_out


def under_each_reading(checkpoints: Sequence[Checkpoint]) -> list[tuple[Checkpoint, ...]]:
    """The checkpoints with the scores of each reading of their logs in turn. Most have just one."""
    count = max((len(scores) for each in checkpoints for scores in each.readings.values()), default=0)

    def under(checkpoint: Checkpoint, reading: int) -> Checkpoint:
        scores = {name: each[reading % len(each)] for name, each in checkpoint.readings.items()}
        known = {name: score for name, score in scores.items() if score is not None}
        return replace(checkpoint, metrics=checkpoint.metrics | known, readings={})

    return [tuple(under(each, reading) for each in checkpoints) for reading in range(count)] or [
        tuple(checkpoints)
    ]


def is_in_doubt(checkpoints: Iterable[Checkpoint], metric: Metric) -> bool:
    return any(metric.name in each.readings for each in checkpoints)


def ranked(checkpoints: Iterable[Checkpoint], metric: Metric) -> list[Checkpoint]:
    """Those with a finite score, best first. Of two equal scores the later ranks first.

    The trainer's scores give the order of those that it scored. One that only `evaluate` scored goes before
    such a checkpoint if `evaluate` scored that worse. The list ends where readings of the logs first differ.
    """
    checkpoints = list(checkpoints)
    if is_in_doubt(checkpoints, metric):
        places = zip(*(ranked(each, metric) for each in under_each_reading(checkpoints)), strict=False)
        agreed = takewhile(
            lambda place: len({(each.name, metric.score(each.metrics)) for each in place}) == 1, places
        )
        return [first for first, *_ in agreed]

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
