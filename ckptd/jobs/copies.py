"""Copies of checkpoints: a capture of a file that may be overwritten, and a verified archive."""

import fcntl
import hashlib
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from ckptd.model.errors import CkptdError
from ckptd.model.layout import STATE
from ckptd.model.run import Checkpoint
from ckptd.store.access import finalise
from ckptd.store.directory import TEMPORARY, Directory

# From linux/fs.h: share the blocks until one of the two files changes.
_FICLONE = 0x40049409
_CHUNK = 1 << 20


def clone(run: Directory, path: str, target: Path) -> None:
    """Copy a file with its modification time, by reflink where the file system has that."""
    with open(run.open_file(path), "rb") as reader, open(target, "xb", opener=_private) as writer:
        status = os.fstat(reader.fileno())
        try:
            fcntl.ioctl(writer.fileno(), _FICLONE, reader.fileno())
        except OSError:
            shutil.copyfileobj(reader, writer, _CHUNK)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _hash(fd: int) -> bytes:
    with open(fd, "rb") as file:
        # Past the page cache, so that it is the stored bytes that are compared.
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        return hashlib.file_digest(file, "sha256").digest()


def _is_copy(run: Directory, path: str, copy: Path) -> bool:
    return stat.S_ISREG(copy.lstat().st_mode) and _hash(os.open(copy, os.O_RDONLY)) == _hash(
        run.open_file(path)
    )


def _above(run: Directory, path: str) -> Iterator[os.stat_result]:
    """A file and the directories that guard it."""
    yield run.home
    for part in (Path(path), *Path(path).parents[:-1]):
        if status := run.status(str(part)):
            yield status


def archive(run: Directory, checkpoint: Checkpoint, destination: Path) -> Path:
    """Copy a checkpoint below `destination`, and read it back. Returns where it is. Replaces nothing."""

    def place(base: Path, path: str) -> Path:
        return base / path.removeprefix(f"{STATE}/")

    present = [file.path for file in checkpoint.files if os.path.lexists(place(destination, file.path))]
    if not all(_is_copy(run, path, place(destination, path)) for path in present):
        # An earlier save had the same name.
        destination = destination / checkpoint.identity
    for file in checkpoint.files:
        target = place(destination, file.path)
        if not os.path.lexists(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            partial = target.with_name(f".{checkpoint.identity}{TEMPORARY}")
            partial.unlink(missing_ok=True)
            try:
                clone(run, file.path, partial)
                finalise(partial, list(_above(run, file.path)), run.home.st_gid)
                if not _is_copy(run, file.path, partial):
                    raise CkptdError(f"the copy at {target} differs from {file.path}: check that storage")
                with Directory.open(target.parent) as parent:
                    parent.move(partial.name, parent, target.name)
            finally:
                partial.unlink(missing_ok=True)
        elif not _is_copy(run, file.path, target):
            raise CkptdError(f"{target} exists, and is no copy of {file.path}: move it away")
    return place(destination, checkpoint.path)
