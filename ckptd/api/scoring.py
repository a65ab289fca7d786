"""What sums a run up: the metric to show or suggest, its best checkpoint, and its newest."""

import re
from collections.abc import Iterable
from contextlib import suppress

from ckptd.model.errors import UsageError
from ckptd.model.metric import Metric
from ckptd.model.run import Checkpoint, Run
from ckptd.policy.health import checked_series, ranked
from ckptd.survey.survey import Survey

_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|eval|dev)(?![a-z])", re.IGNORECASE)


def is_held_out(name: str) -> bool:
    return bool(_HELD_OUT.search(name))


def likely_metric(names: Iterable[str]) -> Metric | None:
    """One whose direction is known: from validation before training, and a loss before the rest."""
    order = sorted(set(names), key=lambda name: (not is_held_out(name), "loss" not in name, len(name), name))
    for name in order:
        with suppress(UsageError):
            return Metric.parse(name)
    return None


def metric_names(run: Run) -> set[str]:
    return {name for each in run.checkpoints for name in each.metrics}


def shown_metric(survey: Survey) -> Metric | None:
    return next(iter(survey.policy.wanted_metrics), None) or likely_metric(metric_names(survey.plan.run))


def best_of(survey: Survey, metric: Metric) -> Checkpoint | None:
    run = survey.plan.run
    all_series = (checked_series(run, series, survey.context.facts, "structure") for series in run.series)
    return next(iter(ranked((each for checked in all_series for each in checked.usable), metric)), None)


def newest_of(run: Run) -> Checkpoint | None:
    ends = (series.checkpoints[-1] for series in run.series if series.checkpoints and not series.superseded)
    return max(ends, key=lambda each: each.time, default=None)
