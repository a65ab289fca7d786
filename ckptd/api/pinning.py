"""`ckptd pin` and `ckptd unpin`."""

import os
from pathlib import Path

from ckptd.api.runs import PathLike, runs_with_state, survey_all
from ckptd.config.setup import Setup
from ckptd.model.errors import CkptdError, UsageError
from ckptd.model.layout import STATE
from ckptd.model.run import Checkpoint
from ckptd.store import locks, outputs, pins, trash
from ckptd.store.directory import Directory

# A joined run is this far above a file inside one of its checkpoints: version_0/checkpoints/step-10/file.
_LEVELS = 4


def located(path: PathLike) -> Path:
    """Absolute, with the symlinks of its directories resolved, but not its own."""
    absolute = Path(os.path.abspath(path))
    return Path(os.path.realpath(absolute.parent), absolute.name)


def _runs_above(path: Path) -> list[Path]:
    """The directories that may be the path's run. One that a daemon has worked in comes first."""
    above = [each for each in path.parents[:_LEVELS] if STATE not in each.parts and each.is_dir()]
    return [each for each in above if (each / STATE).is_dir()] + above[:2]


def checkpoint_at(path: Path, config: PathLike | None) -> tuple[Path, Checkpoint] | None:
    for run in _runs_above(path):
        for found in survey_all(Setup([run], config), wait=False, deep=False).runs:
            for each in found.survey.run.checkpoints:
                if any(path.is_relative_to(run / name) for name in (each.name, each.path, *each.members)):
                    return run, each
    return None


def _pin_average(path: Path) -> Path | None:
    if not path.parent.is_dir():
        return None
    for shelf in _runs_above(path):
        with Directory.open(shelf) as directory:
            if path in outputs.read(directory, [path.parent]):
                return outputs.save_copy(directory, path)
    return None


def pin(checkpoint: PathLike, config: PathLike | None = None) -> tuple[Path, str]:
    """Returns what is now safe, and what was done. An average is copied, since the next would replace it."""
    path = located(checkpoint)
    if copy := _pin_average(path):
        return copy, "saved a copy of the average, which no later one replaces"
    found = checkpoint_at(Path(os.path.realpath(path)), config)
    if found is None:
        for run in _runs_above(path):
            with Directory.open(run) as directory:
                if any(run / entry.name == path for entry in trash.entries(directory)):
                    raise UsageError(
                        f"{checkpoint} is in the trash: `ckptd trash restore` brings it back, pinned"
                    )
        problem = "is no checkpoint that ckptd would remove" if path.exists() else "does not exist"
        raise UsageError(f"{checkpoint} {problem}: `ckptd plan` lists the checkpoints")
    run, record = found
    with Directory.open(run) as directory, locks.editing(directory):
        if directory.status(record.members[0]) is None:
            raise CkptdError(
                f"{checkpoint} has just been removed: `ckptd trash restore` brings it back, pinned"
            )
        return run / record.path, "pinned" if pins.add(directory, record.name) else "already pinned"


def _drop_pins(run: Path, only: str | None = None) -> list[tuple[Path, str]]:
    with Directory.open(run) as directory:
        names = [name for name in pins.read(directory) if only in (None, name)]
        for name in names:
            with locks.editing(directory):
                pins.drop(directory, name)
    return [(run / name, "unpinned") for name in names]


def unpin(checkpoint: PathLike, config: PathLike | None = None) -> list[tuple[Path, str]]:
    """`checkpoint` may also be a run or a root, which loses all its pins."""
    path = located(checkpoint)
    found = checkpoint_at(Path(os.path.realpath(path)), config)
    # A pin outlives a checkpoint that something else has deleted.
    named = (
        [(found[0], found[1].name)]
        if found
        else [(run, str(path.relative_to(run))) for run in _runs_above(path)]
    )
    for run, name in named:
        if dropped := _drop_pins(run, only=name):
            return dropped
    if found:
        return [(path, "was not pinned")]
    if path.is_dir() and path.parent.name != outputs.PINNED:
        top = Path(os.path.realpath(path))
        return [each for run in runs_with_state(top) for each in _drop_pins(run)] or [(top, "has no pins")]
    hint = (
        "; a pinned average is a plain copy, which you can delete"
        if path.parent.name == outputs.PINNED
        else ""
    )
    raise UsageError(f"{checkpoint} is no pinned checkpoint{hint}")
