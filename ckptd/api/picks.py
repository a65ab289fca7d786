"""`ckptd.best` and `ckptd.latest`: one path, for scripts."""

import math
from pathlib import Path

from ckptd.api.runs import PathLike, one_run
from ckptd.model.errors import CkptdError, UsageError
from ckptd.model.metric import Metric
from ckptd.model.run import Checkpoint
from ckptd.model.text import listed
from ckptd.policy.health import CheckedSeries, checked_series, ranked
from ckptd.survey.survey import Survey


def series_of(survey: Survey, series: str | None) -> list[CheckedSeries]:
    """The run's series, or the one with this label. What is known to be damaged or diverged is left out."""
    run = survey.plan.run
    chosen = [each for each in run.series if series in (None, each.label, each.key)]
    if not chosen:
        raise UsageError(
            f"{run.path} has no series {series}; it has {listed({each.label for each in run.series})}"
        )
    return [checked_series(run, each, survey.context.facts, "structure") for each in chosen]


def metric_for(survey: Survey, by: str | None) -> Metric:
    if by is None and not survey.policy.wanted_metrics:
        raise UsageError(f"name the metric to rank by with --by. {metrics_found(survey)}")
    return survey.policy.wanted_metrics[0] if by is None else Metric.parse(by)


def metrics_found(survey: Survey) -> str:
    names = sorted({name for each in survey.plan.run.checkpoints for name in each.metrics})
    return f"Metrics found: {listed(names, 40)}" if names else "No metrics were found"


def latest(run: PathLike, *, series: str | None = None, config: PathLike | None = None) -> Path:
    """The newest complete checkpoint of a run that is not known to be diverged or damaged."""
    survey = one_run(run, config, read_logs=False)
    found = survey.run
    newest: list[Checkpoint] = []
    for checked in series_of(survey, series):
        if not checked.series.superseded:
            newest += [each for each in checked.usable if each.resumable][-1:] or checked.usable[-1:]
    if not newest:
        raise CkptdError(f"{found.path} has no complete, healthy checkpoint: `ckptd plan` says why")
    return found.path / max(newest, key=lambda each: each.time).path


def best(
    run: PathLike,
    by: str | None = None,
    *,
    include_averages: bool = False,
    series: str | None = None,
    config: PathLike | None = None,
) -> Path:
    """The checkpoint with the best score. `by` defaults to what the run's policy ranks by.

    With `include_averages`, the averages that `evaluate` has scored compete too.
    """
    survey = one_run(run, config, by)
    metric = metric_for(survey, by)
    checkpoints = ranked((each for checked in series_of(survey, series) for each in checked.usable), metric)
    models = {survey.run.path / each.path: metric.score(each.metrics) for each in checkpoints[:1]}
    for path, output in survey.context.outputs.items() if include_averages else ():
        if output.intact and (series is None or path.name.startswith(f"{series}.")):
            models[path] = metric.score(output.manifest.metrics)
    scores = {path: score for path, score in models.items() if score is not None and not math.isnan(score)}
    if not scores:
        notes = [f"nothing in {survey.run.path} has a score for {metric.name}. {metrics_found(survey)}"]
        raise CkptdError("\n".join([*notes, *survey.run.warnings]))
    return min(scores, key=lambda path: metric.badness(scores[path]))
