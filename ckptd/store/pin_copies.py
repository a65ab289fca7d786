"""The copies that keep a pin's bytes, whatever the trainer deletes or overwrites.

A copy is a directory `pinned/<id>` that is laid out like an entry of the trash.
"""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace
from xxhash import xxh3_128

from ckptd.model.errors import CkptdError
from ckptd.model.layout import PINNED_COPIES
from ckptd.model.run import Checkpoint, stamp_of
from ckptd.model.stored import TrashEntry
from ckptd.store import journal, scratch, trash
from ckptd.store.files import access, records
from ckptd.store.files.directory import Directory
from ckptd.store.files.run_directory import RunDirectory

# An unpinned copy may be the only one, so it gets as long in the trash as what a first pass removes.
_TRASH_FOR = 86400.0


def copies(run: Directory) -> list[TrashEntry]:
    """Oldest first."""
    names = (name for name in run.names(PINNED_COPIES) if "." not in name)
    return [entry for name in names if (entry := trash.read_entry(run, f"{PINNED_COPIES}/{name}"))]


def path_of(copy: TrashEntry) -> str:
    """What a user's loading code is given."""
    return f"{PINNED_COPIES}/{copy.id}/files/{copy.path}"


def is_in_run(run: Directory, copy: TrashEntry) -> bool:
    """Whether the original is still as it was copied."""
    with suppress(CkptdError):
        return stamp_of(file for member in copy.members for file in run.files(member)) == copy.stamp
    return False


def hashes_in(directory: Directory, members: Iterable[str], below: str = "") -> dict[str, str]:
    """Of the files of a checkpoint, or of its copy that lies `below`."""
    hashes = {}
    for file in (each for member in members for each in directory.files(below + member)):
        total = xxh3_128()
        with open(directory.open_file(file.path), "rb") as reader:
            while chunk := reader.read(1 << 20):
                total.update(chunk)
        hashes[file.path.removeprefix(below)] = total.hexdigest()
    return hashes


def hashes_of(run: Directory, copy: TrashEntry) -> dict[str, str]:
    return hashes_in(run, copy.members, f"{PINNED_COPIES}/{copy.id}/files/")


def renew(run: RunDirectory, copy: TrashEntry) -> None:
    """Copy the checkpoint's files over those of its copy, which keeps its path."""
    here, paths = f"{PINNED_COPIES}/{copy.id}", [each.path for one in copy.members for each in run.files(one)]
    for path in paths:
        run.copy(path, run, f"{here}/files/{path}")
    access.finalise(run.locate(here), access.guards(map(run.locate, paths), run.home_path), run.owner.st_gid)


def stage(run: RunDirectory, checkpoint: Checkpoint, staged: Directory, path: Path) -> None:
    """Copy the checkpoint's files into `staged`, which `path` leads to."""
    for file in checkpoint.files:
        run.copy(file.path, staged, f"files/{file.path}")
    if not all(map(run.has, checkpoint.files)):
        raise CkptdError(f"{run.locate(checkpoint.path)} changed while it was copied: try again")
    entry = TrashEntry(
        id=trash.new_id(),
        name=checkpoint.name,
        path=checkpoint.path,
        members=checkpoint.members,
        step=checkpoint.step,
        size=checkpoint.size,
        frees=checkpoint.size,
        time=time.time(),
        expires=0.0,
        reasons=(),
        stamp=stamp_of(checkpoint.files),
        hashes=hashes_in(staged, checkpoint.members, "files/"),
    )
    records.write(staged, "entry.json", entry)
    sources = access.guards((run.locate(file.path) for file in checkpoint.files), run.home_path)
    access.finalise(path, sources, run.owner.st_gid)


def commit(run: Directory, checkpoint: Checkpoint, staged: str) -> TrashEntry:
    """Make a staged copy count, unless there is one of the same save. The caller holds `locks.editing`."""
    if existing := copy_of(run, checkpoint):
        return existing
    if (entry := records.read(run, f"{staged}/entry.json", TrashEntry)) is None:
        raise CkptdError(f"the copy of {checkpoint.name} in {staged} has gone")
    run.move(staged, run, f"{PINNED_COPIES}/{entry.id}")
    return entry


def copy_of(run: Directory, checkpoint: Checkpoint) -> TrashEntry | None:
    wanted = checkpoint.name, stamp_of(checkpoint.files)
    return next((each for each in copies(run) if (each.name, each.stamp) == wanted), None)


def release(run: Directory, copy: TrashEntry) -> bool:
    """Returns whether it went to the trash, as the only one left. The caller holds `locks.editing`."""
    here = f"{PINNED_COPIES}/{copy.id}"
    if is_in_run(run, copy):
        scratch.discard(run, here)
        return False
    now = time.time()
    entry = replace(copy, time=now, expires=now + _TRASH_FOR, reasons=("the copy of a pin that was dropped",))
    records.write(run, f"{here}/entry.json", entry)
    journal.append(run, trash.journal_line(entry))
    run.move(here, run, f"{trash.TRASH}/{copy.id}")
    return True
