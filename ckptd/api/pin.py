"""`ckptd pin` and `ckptd unpin`."""

import os
import warnings
from contextlib import suppress
from pathlib import Path

from ckptd.api.runs import PathLike, homes_around, located, run_or_checkpoint
from ckptd.api.saves import known_damage, numbered_at, save_at, with_home
from ckptd.api.trash import entries
from ckptd.model.errors import NO_ROOM, CkptdError, CkptdWarning, UsageError
from ckptd.model.run import Checkpoint, State
from ckptd.model.text import size_text
from ckptd.store import homes, pin_copies, pins
from ckptd.store.averages import outputs
from ckptd.store.files import locks
from ckptd.store.files.directory import Directory
from ckptd.store.files.run_directory import RunDirectory
from ckptd.store.scratch import scratch
from ckptd.survey.survey import Survey

UNPINNED = "unpinned"


def pin(checkpoint: PathLike, config: PathLike | None = None) -> tuple[Path, str, Path]:
    """Returns what was pinned, what was done, and where the copy of it is."""
    path = located(checkpoint)
    with suppress(FileNotFoundError, NotADirectoryError), Directory.open(path.parent) as place:
        if outputs.manifest_of(place, path.name) and place.status(path.name):
            saved = outputs.save_copy(place, path.name)
            return saved, "saved a copy of the average, which no later one replaces", saved
    found = save_at(Path(os.path.realpath(path)), config)
    if found is None:
        if not path.exists() and _is_in_trash(path):
            raise UsageError(f"{checkpoint} is in the trash: `ckptd trash restore` brings it back, pinned")
        problem = "is no checkpoint that ckptd would remove" if path.exists() else "does not exist"
        raise UsageError(f"{checkpoint} {problem}: `ckptd plan` lists the checkpoints")
    survey, record = found
    if not record.identity and record.state is not State.COMPLETE:
        raise CkptdError(f"{path} is {record.state} ({record.problem}): try again once it is saved")
    with with_home(survey) as directory:
        with locks.editing(directory):
            if directory.status(record.members[0]) is None:
                raise CkptdError(
                    f"{checkpoint} has just been removed: `ckptd trash restore` brings it back, pinned"
                )
            is_new = pins.add(directory, record.name)
            if not pins.mark_run(directory, pins.read(directory)):
                text = f"this pin is stored in {directory.home_path}: take that along if you move the run"
                warnings.warn(text, CkptdWarning, stacklevel=2)
        copy = pin_copies.copy_of(directory, record)
        done = "pinned" if is_new or copy is None else "already pinned"
        copied = pin_copies.path_of(copy) if copy else _copy(directory, survey, record)
        return directory.locate(record.path), done, directory.locate(copied)


def _is_in_trash(path: Path) -> bool:
    with suppress(CkptdError):
        return any(each.path == path for each in entries.find(path))
    return False


def _copy(run: RunDirectory, survey: Survey, checkpoint: Checkpoint) -> str:
    later = f"{run.locate(checkpoint.path)} is pinned, but has no copy yet"
    if checkpoint.state is State.CHANGING:
        raise CkptdError(f"{later}, since it is still being written: pin it again once it is saved")
    if damage := known_damage(survey, checkpoint):
        raise CkptdError(f"{later}, since it is damaged: {damage}. Try `ckptd verify --repair`")
    no_room = CkptdError(
        f"{later}: {size_text(checkpoint.size)} more would leave no room for the next saves. "
        "`ckptd watch` makes the copy once there is room"
    )
    if survey.room and survey.room.free < checkpoint.size + survey.plan.reserve:
        raise no_room
    try:
        with scratch(run) as private:
            staged = f"{private.relative_to(run.home_path)}/copy"
            with run.child(staged, create=True) as directory:
                pin_copies.stage(run, checkpoint, directory, directory.path)
            with locks.editing(run):
                return pin_copies.path_of(pin_copies.commit(run, checkpoint, staged))
    except OSError as error:
        raise no_room if error.errno in NO_ROOM else error from None


def unpin(
    where: PathLike, config: PathLike | None = None, *, restored: bool = False
) -> list[tuple[Path, str]]:
    """`where` is a checkpoint, or a run or a root, which loses all its pins.

    With `restored`, only the pins that `ckptd trash restore` has set are dropped.
    """
    path, real = run_or_checkpoint(where), Path(os.path.realpath(where))
    found = numbered_at(real, config)
    if found:
        path = found[0].run.locate(found[1].name)
    around = homes_around(path)
    for run in (*path.parents, *(Path(each) for each, _, _ in os.walk(path))):
        if run not in around and pins.is_marked(run):
            around[run] = homes.make(run, homes.proposed(run, beside=True, allows_hidden_entry=lambda: False))
    # A pin outlives a checkpoint that something else has deleted.
    dropped = [each for run, home in around.items() for each in _drop(run, home, {path, real}, restored)]
    if dropped or found:
        return dropped or [(path, "is no restored checkpoint" if restored else "was not pinned")]
    if (path.is_dir() or path in around) and path.parent.name != outputs.PINNED:
        return [(path, "has no restored checkpoints" if restored else "has no pins")]
    hint = "; a pinned average is a plain copy, which you can delete" * (path.parent.name == outputs.PINNED)
    raise UsageError(f"{where} is no pinned checkpoint{hint}")


def _drop(run: Path, home: Path, paths: set[Path], restored: bool) -> list[tuple[Path, str]]:
    with RunDirectory(run, home) as directory:
        pinned = pins.read(directory)
        done = {
            name: UNPINNED
            for name in pinned.pins
            if any(each.is_relative_to(path) for each in (run, directory.locate(name)) for path in paths)
            and (pinned.is_restored(name) or not restored)
        }
        if done:
            with locks.editing(directory):
                # The copies first, so that a crash leaves none that no pin accounts for.
                for copy in pin_copies.copies(directory):
                    if copy.name in done and pin_copies.release(directory, copy):
                        done[copy.name] = f"{UNPINNED}, and its copy is in the trash for a day"
                pins.drop(directory, done)
        return [(directory.locate(name), what) for name, what in done.items()]
