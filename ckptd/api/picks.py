"""`ckptd.best` and `ckptd.latest`: one path, for scripts."""

import math
from pathlib import Path

from ckptd.api.runs import PathLike, one_run
from ckptd.daemon.survey import Survey
from ckptd.model.errors import CkptdError, UsageError
from ckptd.model.metric import Metric
from ckptd.model.run import Checkpoint
from ckptd.model.text import listed
from ckptd.policy.roster import Roster, ranked, roster_of


def rosters_of(survey: Survey, series: str | None) -> list[Roster]:
    """The run's series, or the one with this label. What is known to be damaged or diverged is left out."""
    run = survey.plan.run
    chosen = [each for each in run.series if series in (None, each.label, each.key)]
    if not chosen:
        raise UsageError(
            f"{run.path} has no series {series}; it has {listed({each.label for each in run.series})}"
        )
    return [roster_of(run, each, survey.facts.findings, "structure") for each in chosen]


def metric_for(survey: Survey, by: str | None) -> Metric:
    if by is None and not survey.policy.wanted_metrics:
        raise UsageError(f"name the metric to rank by with --by. {metrics_found(survey)}")
    return survey.policy.wanted_metrics[0] if by is None else Metric.parse(by)


def metrics_found(survey: Survey) -> str:
    names = sorted({name for each in survey.plan.run.checkpoints for name in each.metrics})
    return f"Metrics found: {listed(names, 40)}" if names else "No metrics were found"


def latest(run: PathLike, *, series: str | None = None, config: PathLike | None = None) -> Path:
    """The newest complete checkpoint of a run that is not known to be diverged or damaged."""
    survey = one_run(run, config)
    newest: list[Checkpoint] = []
    for roster in rosters_of(survey, series):
        if not roster.series.superseded:
            newest += [each for each in roster.usable if each.resumable][-1:] or roster.usable[-1:]
    if not newest:
        raise CkptdError(f"{survey.run.path} has no complete, healthy checkpoint: `ckptd plan` says why")
    return survey.run.path / max(newest, key=lambda each: each.time).path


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
    checkpoints = ranked((each for roster in rosters_of(survey, series) for each in roster.usable), metric)
    models = {survey.run.path / each.path: metric.score(each.metrics) for each in checkpoints[:1]}
    for path, output in survey.facts.outputs.items() if include_averages else ():
        if output.intact and (series is None or path.name.startswith(f"{series}.")):
            models[path] = metric.score(output.manifest.metrics)
    scores = {path: score for path, score in models.items() if score is not None and not math.isnan(score)}
    if not scores:
        notes = [f"nothing in {survey.run.path} has a score for {metric.name}. {metrics_found(survey)}"]
        raise CkptdError("\n".join([*notes, *survey.run.warnings]))
    return min(scores, key=lambda path: metric.badness(scores[path]))
