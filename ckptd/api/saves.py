"""Finds the save that a path names, with its run, for the commands that act on single saves."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from ckptd import formats
from ckptd.api.runs import PathLike, survey_all
from ckptd.config.setup import Setup
from ckptd.discovery.siblings import paired_directories
from ckptd.formats import Inspection
from ckptd.jobs.verify import check, damage_since
from ckptd.model.errors import CkptdError
from ckptd.model.health import Health, after
from ckptd.model.layout import AVERAGED, STATE, run_named_by
from ckptd.model.run import Checkpoint, Run, State, stamp_of
from ckptd.model.stored import health_of
from ckptd.store import homes, verified
from ckptd.store.files import access
from ckptd.store.files.directory import Directory
from ckptd.store.files.run_directory import RunDirectory
from ckptd.survey.survey import Survey
from ckptd.survey.surveyor import home_for

# A joined run is this far above a file inside one of its checkpoints: version_0/checkpoints/step-10/file.
_LEVELS = 4


def _runs_above(path: Path) -> list[Path]:
    """The directories that may be the path's run. Those that have a home come first."""
    above = [
        run_named_by(each) for each in path.parents[:_LEVELS] if STATE not in each.parts and each.is_dir()
    ]
    paired = [each.parent for each in above[:2] if each.name in paired_directories(each.parent)]
    return list(dict.fromkeys([*filter(homes.existing_home, above), *paired, *above[:2]]))


def _surveys_above(path: Path, config: PathLike | None, wait: bool = False) -> list[Survey]:
    setups = (Setup([run], config) for run in _runs_above(path))
    surveys = [each.survey for setup in setups for each in survey_all(setup, wait=wait, deep=False).runs]
    found = filter(None, (_checkpoint_in([survey], path) for survey in surveys))
    roots = [survey.run.locate(each.path) for survey, each in found if _holds_runs(survey, each, config)]
    return [each for each in surveys if all(each.run.path.is_relative_to(root) for root in roots)]


def _holds_runs(survey: Survey, checkpoint: Checkpoint, config: PathLike | None) -> bool:
    """From above, a root named `ckpt2` looks like one save. But a save holds no saves of other steps."""
    if not (top := survey.run.locate(checkpoint.path)).is_dir() or checkpoint.held_only:
        return False
    below = survey_all(Setup([top], config), wait=False, read_logs=False, for_removal=False).runs
    runs = (each.survey.run for each in below if each.survey.run.path != top)
    return sum(each.step != checkpoint.step for run in runs for each in run.checkpoints) > 1


def _checkpoint_in(surveys: list[Survey], path: Path) -> tuple[Survey, Checkpoint] | None:
    for survey in surveys:
        for each in survey.run.checkpoints:
            if any(
                path.is_relative_to(survey.run.locate(name)) for name in (each.name, each.path, *each.members)
            ):
                return survey, each
    return None


def numbered_at(path: Path, config: PathLike | None) -> tuple[Survey, Checkpoint] | None:
    """The checkpoint of a series that a real path is, or is part of, with its run."""
    return _checkpoint_in(_surveys_above(path, config), path)


def _inspect_unnumbered(path: Path) -> Inspection | None:
    return (
        formats.inspect(path) if (path.is_file() or path.is_dir()) and not homes.existing_home(path) else None
    )


def _unnumbered(run: Run, name: str, inspection: Inspection) -> Checkpoint:
    with Directory.open(run.path) as directory:
        files = tuple(directory.files(name))
    return Checkpoint(
        name=name,
        path=name,
        source=name,
        members=(name,),
        files=files,
        step=0,
        time=max((file.mtime_ns for file in files), default=0) / 1e9,
        identity="",
        stamp=stamp_of(files),
        state=inspection.state,
        problem=inspection.problem,
    )


def _unnumbered_in(surveys: list[Survey], path: Path) -> tuple[Survey, Checkpoint] | None:
    """Weights that belong to no series, such as last.ckpt."""
    survey = next((each for each in surveys if path.is_relative_to(each.run.path)), None)
    if survey and (inspection := _inspect_unnumbered(path)):
        return survey, _unnumbered(survey.run, str(path.relative_to(survey.run.path)), inspection)
    return None


def saves_of(run: Run) -> list[Checkpoint]:
    """Its checkpoints, and the weights beside them that belong to no series, such as best.pt."""
    saves = [*run.checkpoints, *run.loose]
    known = {AVERAGED, *(member.partition("/")[0] for each in saves for member in each.members)}
    for name in sorted(set(os.listdir(run.path)) - known) if run.path.is_dir() else ():
        is_hidden_or_link = name.startswith(".") or (run.path / name).is_symlink()
        inspection = None if is_hidden_or_link else _inspect_unnumbered(run.path / name)
        if inspection and (inspection.has_weights or inspection.state is State.INCOMPLETE):
            saves.append(_unnumbered(run, name, inspection))
    return saves


def save_at(path: Path, config: PathLike | None) -> tuple[Survey, Checkpoint] | None:
    """The checkpoint or the unnumbered weights that a real path is, or is part of, with its run."""
    surveys = _surveys_above(path, config, wait=True)
    return _checkpoint_in(surveys, path) or _unnumbered_in(surveys, path)


def kept_health(survey: Survey, checkpoint: Checkpoint) -> Health | None:
    """What `ckptd verify`, or else the run's daemon, found when it last read a checkpoint."""
    found = survey.context.verified.get(verified.key_of(checkpoint))
    return found or health_of(survey.context.facts, checkpoint.name, checkpoint.stamp)


def read_again(survey: Survey, checkpoint: Checkpoint) -> Health:
    """Compare a checkpoint with its checksums. New damage goes on record, if this user may write there."""
    earlier = kept_health(survey, checkpoint)
    found = check(
        survey.run.locate, checkpoint, survey.policy.weights_key, full=bool(earlier and earlier.full)
    )
    health = replace(after(earlier, found), checked_at=time.time(), ctime_ns=checkpoint.ctime_ns)
    if earlier and damage_since(earlier, found) and not earlier.damage:
        with suppress(CkptdError, OSError), with_home(survey) as directory:
            verified.add(directory, {verified.key_of(checkpoint): health}, saves_of(survey.run))
    return health


def known_damage(survey: Survey, checkpoint: Checkpoint) -> str:
    """Only a checkpoint with a checksum on record is read for this."""
    earlier = kept_health(survey, checkpoint)
    return read_again(survey, checkpoint).damage if earlier and earlier.checksum else ""


@contextmanager
def with_home(survey: Survey) -> Iterator[RunDirectory]:
    """Open a run in order to change its state. It gets a home, closed to those who cannot read its saves."""
    run, home = survey.run.path, survey.run.home
    if home == run:
        home = home_for(survey.run, survey.policy)
    with RunDirectory(run, homes.make(run, home)) as directory:
        files = (survey.run.locate(file.path) for each in survey.run.checkpoints for file in each.files)
        access.restrict(directory, files, ())
        yield directory
