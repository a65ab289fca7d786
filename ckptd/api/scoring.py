"""What sums a run up: the metric to show or suggest, its best checkpoint, and its newest."""

from pathlib import Path

from ckptd.model.metric import AUTO, Metric
from ckptd.model.run import Checkpoint, Run
from ckptd.policy.evaluations import curves
from ckptd.policy.health import checked_series
from ckptd.policy.ranking import likely_metric, ranked
from ckptd.survey.survey import Survey


def metric_names(run: Run) -> set[str]:
    return {name for each in run.checkpoints for name in each.metrics}


def shown_metric(survey: Survey) -> Metric | None:
    wanted = (each for each in survey.policy.wanted_metrics if each.name != AUTO)
    return next(wanted, None) or likely_metric(metric_names(survey.plan.run))


def best_of(survey: Survey, metric: Metric) -> Checkpoint | None:
    run = survey.plan.run
    all_series = (checked_series(run, series, survey.context.facts, "structure") for series in run.series)
    return next(iter(ranked((each for checked in all_series for each in checked.usable), metric)), None)


def published_scores(survey: Survey, output: Path) -> dict[str, float]:
    published = survey.context.outputs.get(output)
    return published.manifest.metrics if published and published.intact else {}


def verdict_on(survey: Survey) -> curves.Comparison | None:
    """Whether averaging helps the run."""
    run, context, policy = survey.plan.run, survey.context, survey.policy
    points = curves.points_of(run, context, policy)
    return curves.verdict(run, points, curves.metric_of(points, context, policy))


def newest_of(run: Run) -> Checkpoint | None:
    ends = (series.checkpoints[-1] for series in run.series if series.checkpoints and not series.superseded)
    return max(ends, key=lambda each: each.time, default=None)
