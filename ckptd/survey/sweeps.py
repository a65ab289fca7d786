"""Gathers the runs of each sweep for `policy.sweep`, for the daemon and every command alike."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from ckptd.config.roots import Root
from ckptd.discovery import References
from ckptd.discovery.params import params_of
from ckptd.discovery.runs.versions import trainings
from ckptd.model.context import Context
from ckptd.model.layout import IN_HOME, run_named_by
from ckptd.model.metric import Metric
from ckptd.model.run import Checkpoint, stand_in
from ckptd.model.sweep import Standing, Swept, Verdict
from ckptd.policy.best_models import last_step
from ckptd.policy.retention.trash import is_swept
from ckptd.policy.sweep import verdicts
from ckptd.policy.sweep.standing import newest_save, swept_record
from ckptd.store.averages.accumulators import RUNNING
from ckptd.store.files.run_directory import RunDirectory
from ckptd.survey.survey import Survey


def verdicts_of(root: Root, surveys: Mapping[Survey, Path]) -> dict[Path, Verdict]:
    """By run. Each survey comes with the root of the watch whose policy it shows."""
    sweeps: dict[tuple[Path, Metric, int], dict[Path, Standing]] = defaultdict(dict)
    for survey, top in surveys.items():
        if (standing := survey.plan.standing) and (
            survey.run.checkpoints or standing.was_swept or survey.run.doubt
        ):
            policy, file, _ = root.in_force(survey.run.path)
            # A sweep that a `ckptd.toml` sets up is one of the runs below that file.
            scope = run_named_by(file.parent) if file and policy.sweep != root.policy.sweep else top
            sweeps[scope, standing.metric, standing.keep_runs][survey.run.path] = standing
    found = {}
    for (scope, metric, keep_runs), standings in sweeps.items():
        entrants = [_training(scope, parts, standings) for parts in trainings(standings)]
        rest = f" (among the runs in {root.below} only, though the sweep is all of {scope})"
        for path, verdict in verdicts.verdicts(entrants, metric, keep_runs).items():
            found[path] = replace(
                verdict, words=verdict.words + rest * (not scope.is_relative_to(root.below))
            )
    return found


def _training(scope: Path, parts: list[Path], standings: Mapping[Path, Standing]) -> verdicts.Training:
    known = {path: standings[path] for path in parts if path in standings}
    # An earlier version that never saved hides nothing. The last one may be about to save.
    unknown = [path for path in parts if path not in known and (path == parts[-1] or _has_entries(path))]
    doubt = f"{os.path.relpath(unknown[-1], scope)} is part of it, and cannot be judged" if unknown else ""
    return verdicts.Training(os.path.relpath(next(iter(known)), scope), known, doubt)


def _has_entries(directory: Path) -> bool:
    try:
        return bool(os.listdir(directory))
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def made_in(directory: RunDirectory, context: Context, references: References | None) -> Iterator[Checkpoint]:
    """The averages that `watch` has made in the run's home and nobody has changed, and their accumulators."""
    home = directory.home_path
    targets = [
        (Path(each.target), each.source) for each in (references.into(home.parent) if references else ())
    ]
    for path, output in context.outputs.items():
        if output.intact and output.manifest.settings and home in path.parent.parents:
            name = f"{IN_HOME}/{path.relative_to(home)}"
            members = name, f"{name}.json"
            yield replace(
                stand_in(name),
                members=members,
                files=tuple(file for member in members for file in directory.files(member)),
                step=last_step(output),
                needed=tuple(
                    source
                    for target, source in targets
                    if target.is_relative_to(path) or target == path.parent
                ),
            )
    if files := tuple(directory.files(RUNNING)):
        yield replace(stand_in(RUNNING), files=files)


def record_of(survey: Survey) -> Swept | None:
    """What to store before this plan is carried out."""
    plan, standing = survey.plan, survey.plan.standing
    known = swept_record(plan.run, survey.context.facts)
    going = [each for each in (*plan.decisions, *plan.leftovers) if is_swept(each)]
    if standing is None or standing.was_swept or all(each.waits_for for each in going):
        return known
    return Swept(
        newest=known.newest if known else newest_save(plan.run),
        is_recorded=plan.run.ending.is_recorded or bool(known and known.is_recorded),
        metric=str(standing.metric),
        best=standing.best,
        params=(known.params if known else {}) | params_of(plan.run)[0],
        going=tuple(each.checkpoint.identity for each in going),
    )
