"""Copies a checkpoint to the archive, and reads the copy back, before the checkpoint is removed."""

import hashlib
import os
import stat
from pathlib import Path

from ckptd.jobs.protocol import ActingDaemon, JobKind, Work
from ckptd.model.errors import CkptdError
from ckptd.model.jobs import Archive, Order, Outcome
from ckptd.model.run import Checkpoint
from ckptd.store.access import finalise, guards
from ckptd.store.directory import TEMPORARY, Directory
from ckptd.store.removal import place_in_archive
from ckptd.store.run_directory import RunDirectory


class ArchiveKind(JobKind[Archive]):
    def perform(self, work: Work, job: Archive) -> Outcome:
        return Outcome(archived=str(_archive(work.run, job.inputs[0], Path(job.destination))))

    def commit(
        self, daemon: ActingDaemon, run: RunDirectory, order: Order, job: Archive, outcome: Outcome
    ) -> None:
        daemon.facts.update(
            archived=daemon.facts.current.archived | {job.inputs[0].identity: outcome.archived}
        )


def _hash(fd: int) -> bytes:
    with open(fd, "rb") as file:
        # Past the page cache, so that it is the stored bytes that are compared.
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        return hashlib.file_digest(file, "sha256").digest()


def _is_copy(run: RunDirectory, path: str, copy: Path) -> bool:
    return stat.S_ISREG(copy.lstat().st_mode) and _hash(os.open(copy, os.O_RDONLY)) == _hash(
        run.open_file(path)
    )


def _archive(run: RunDirectory, checkpoint: Checkpoint, destination: Path) -> Path:
    """Copy a checkpoint below `destination`, and read it back. Returns where it is. Replaces nothing."""
    present = [
        file.path for file in checkpoint.files if os.path.lexists(place_in_archive(destination, file.path))
    ]
    if not all(_is_copy(run, path, place_in_archive(destination, path)) for path in present):
        # An earlier save had the same name.
        destination = destination / checkpoint.identity
    for file in checkpoint.files:
        target = place_in_archive(destination, file.path)
        if not os.path.lexists(target):
            partial = target.with_name(f".{checkpoint.identity}{TEMPORARY}")
            with Directory.open(target.parent, create=True) as parent:
                try:
                    parent.delete(partial.name)
                    run.copy(file.path, parent, partial.name)
                    finalise(
                        partial, guards([run.locate(file.path)], target.parent.resolve()), run.owner.st_gid
                    )
                    if not _is_copy(run, file.path, partial):
                        raise CkptdError(f"the copy at {target} differs from {file.path}: check that storage")
                    parent.move(partial.name, parent, target.name)
                finally:
                    parent.delete(partial.name)
        elif not _is_copy(run, file.path, target):
            raise CkptdError(f"{target} exists, and is no copy of {file.path}: move it away")
    return place_in_archive(destination, checkpoint.path)
