"""Turns what `ckptd average` was given, files or runs, into the checkpoints to average, oldest first."""

import os
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ckptd import formats
from ckptd.api.picks import metrics_found, read_until_chosen, series_of
from ckptd.api.runs import PathLike, one_run, survey_all
from ckptd.api.saves import known_damage, read_again
from ckptd.config.average import Average
from ckptd.config.setup import Setup
from ckptd.jobs.average_maker import Candidate
from ckptd.model.errors import CkptdError, DamagedError, UsageError
from ckptd.model.layout import STATE
from ckptd.model.run import Checkpoint, Run, State
from ckptd.model.text import listed
from ckptd.policy.averages.selection import select
from ckptd.survey.survey import Survey


def candidate_of(run: Run, checkpoint: Checkpoint) -> Candidate:
    source = run.locate(checkpoint.source)
    origins = (*run.log_files, run.home / STATE) if checkpoint.metrics else ()
    output = next(series.output for series in run.series if checkpoint in series.checkpoints)
    return Candidate(
        source, checkpoint.identity, checkpoint.step, checkpoint.metrics, origins, run=run.path, output=output
    )


def is_run(path: Path, run_expected: bool) -> bool:
    """Whether a path is a directory of checkpoints, and not one itself.

    A finished Transformers run is both: its final model lies beside its checkpoints.
    """
    return path.is_dir() and (run_expected or formats.format_of(path) is None) and _known([path])[0] is None


def _known(
    paths: Sequence[Path], weights_key: Sequence[str] = ()
) -> list[tuple[str, Run, Checkpoint, Survey] | None]:
    """For each path that is a checkpoint of a run: its series, the run, its record and the run's survey."""
    parents = {path.parent for path in paths}
    known = {}
    flags = {"weights_key": list(weights_key)} if weights_key else {}
    for found in survey_all(Setup(sorted(parents), None, flags), deep=False).runs:
        run = found.survey.plan.run
        for series in run.series:
            for each in series.checkpoints:
                for name in (each.path, each.source):
                    known[run.locate(name)] = f"{run.path}/{series.key}", run, each, found.survey
    return [known.get(path) for path in paths]


def _require_usable(path: Path, survey: Survey, checkpoint: Checkpoint) -> None:
    run = survey.plan.run
    # The one file that stands for a plain directory may hold only a part of its weights.
    for series in run.series if path != run.locate(checkpoint.source) else ():
        if series.not_averaged and checkpoint in series.checkpoints:
            raise CkptdError(f"{path}: {series.not_averaged}")
    if checkpoint.state is State.CHANGING:
        raise CkptdError(f"{run.locate(checkpoint.path)} is still being written: wait, or leave it out")
    if damage := known_damage(survey, checkpoint):
        raise DamagedError(f"{run.locate(checkpoint.path)} is damaged: {damage}")


def from_files(paths: Sequence[Path], average: Average, weights_key: Sequence[str]) -> list[Candidate]:
    """Those of one series are put in step order, since a shell sorts 10 before 9. Others stay as given."""
    known = _known(paths, weights_key)
    candidates = [
        candidate_of(found[1], found[2]) if found else Candidate(path, str(path), position, {})
        for position, (path, found) in enumerate(zip(paths, known, strict=True), 1)
    ]
    if known[-1] is None and paths[-1].is_dir() and (inspection := formats.inspect(paths[-1])):
        candidates[-1] = candidates[-1]._replace(output=inspection.output)
    # A final or best model beside a run's saves, or in the directory that holds them, belongs to that run.
    nearby = {path.parent: found[0] for path, found in zip(paths, known, strict=True) if found}
    for position, (path, found) in enumerate(zip(paths, known, strict=True)):
        origin = found[0] if found else nearby.get(path) or nearby.get(path.parent) or str(path)
        candidates[position] = candidates[position]._replace(origin=origin)
        if found:
            _require_usable(path, found[3], found[2])
    if None in known or len({found[0] for found in known if found}) > 1:
        if average.running == "power":
            raise UsageError("--running power goes by steps, so it needs checkpoints of one series, or a run")
        if average.stride or average.from_step is not None or average.to_step is not None:
            raise UsageError("--stride, --from-step and --to-step need checkpoints of one series, or a run")
        return candidates
    ordered = sorted(candidates, key=lambda each: each.step)
    if ordered != candidates and isinstance(average.weights, tuple):
        raise UsageError(
            "the files are not in step order, so the weights are ambiguous: list the oldest first"
        )
    chosen: list[Candidate] = []
    for each in reversed(ordered):
        if average.covers(each.step) and (not chosen or chosen[0].step - each.step >= (average.stride or 0)):
            chosen.insert(0, each)
    return chosen


def from_run(
    path: Path, average: Average, series: str | None, config: PathLike | None, weights_key: Sequence[str]
) -> tuple[list[Candidate], Survey]:
    """The average's inputs in one run. They are read first, so that none is diverged or damaged."""
    survey = one_run(path, config, average.by, {"weights_key": list(weights_key)} if weights_key else {})
    current = [checked.series for checked in series_of(survey, series) if not checked.series.superseded]
    if len(current) != 1:
        raise UsageError(
            f"{path} has several series: choose one with --series {listed(each.label for each in current)}"
        )
    if current[0].not_averaged:
        raise CkptdError(f"{path}: {current[0].not_averaged}")
    run, started = survey.plan.run, time.time()
    inputs, checked = read_until_chosen(
        survey,
        current[0],
        lambda checked: select(checked, average).inputs,
        partial(read_again, survey),
        lambda health: health.checked_at >= started,
    )
    if select(checked, average).in_doubt:
        doubt = f"the best by {average.by} in {run.path} depend on how the log is read"
        raise CkptdError("\n".join([doubt, *map(str, run.hints)]))
    if not inputs:
        unscored = average.ranked and average.metric and checked.usable
        why = (
            f"has a score for {average.by}. {metrics_found(survey)}"
            if unscored
            else "is whole, healthy and in range"
        )
        raise CkptdError(f"no checkpoint in {run.path} {why}")
    return [candidate_of(run, each) for each in inputs], survey


def all_of_series(survey: Survey, series: str | None) -> list[Candidate]:
    current = (checked for checked in series_of(survey, series) if not checked.series.superseded)
    return [candidate_of(survey.plan.run, each) for checked in current for each in checked.usable]


def resolved(path: PathLike) -> Path:
    """The user named it, so a symlink is followed."""
    real = Path(os.path.realpath(path))
    # A TensorFlow checkpoint goes by the prefix of its files.
    if not real.exists() and not Path(f"{real}.index").exists():
        raise UsageError(f"{path} does not exist")
    return real
