"""Linux's calls on files: reflinks, leases, owners and the exchange of two names."""

import errno
import fcntl
import os
import shutil
import signal
import time
from pathlib import Path
from typing import BinaryIO

from ckptd.model.errors import NO_ROOM
from ckptd.system.mounts import lock_scope

# From linux/fs.h: share the blocks until one of the two files changes.
_FICLONE = 0x40049409
_RENAME_EXCHANGE = 2
# The last answer of `can_rename_in`, by the device and the minute.
_renames: dict[tuple[int, int], bool] = {}


def copy_contents(reader: BinaryIO, writer: BinaryIO) -> None:
    """By reflink where the file system has that."""
    try:
        fcntl.ioctl(writer.fileno(), _FICLONE, reader.fileno())
    except OSError:
        shutil.copyfileobj(reader, writer, 1 << 20)


def is_open_elsewhere(fd: int) -> bool | None:
    """Linux refuses a write lease on a file that anyone else has open. None where a lease cannot tell."""
    try:
        # An open in this instant signals the holder, and the default signal would kill it.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except BlockingIOError:
        # NFSv4 and SMB refuse every lease that their server has not delegated.
        return True if lock_scope(Path(os.readlink(f"/proc/self/fd/{fd}"))) == "local" else None
    except OSError:
        return None
    return False


def give(fd: int, owner: int, group: int) -> None:
    """Only root may give a file away, and only a member may set its group. Some mounts allow neither."""
    # One may work without the other, as in a user namespace, which refuses those that it does not map.
    for ids in ((owner, group), (owner, -1), (-1, group)):
        try:
            return os.fchown(fd, *ids)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.EACCES, errno.EINVAL, errno.EOPNOTSUPP):
                raise
    return None


def exchange(directory: int, first: str, second: str) -> bool:
    """Swap two entries of a directory in one step. False where the file system cannot, as on NFS."""
    import ctypes

    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if rename is None:
        return False
    if rename(directory, os.fsencode(first), directory, os.fsencode(second), _RENAME_EXCHANGE) == 0:
        return True
    if (number := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
        return False
    raise OSError(number, os.strerror(number), second)


def can_rename_between(first: str, second: str) -> bool:
    """Whether two directories are on one mount. Two mounts of one disk have the same device number."""
    absent = f".{os.urandom(8).hex()}"
    try:
        # The kernel compares the mounts before it looks for the file.
        os.rename(f"{first}/{absent}", f"{second}/{absent}")
    except OSError as error:
        if error.errno == errno.EXDEV:
            return False
    return os.stat(first).st_dev == os.stat(second).st_dev


def can_rename_in(directory: Path) -> bool:
    """False on a mounted bucket that has no renames, or none of a directory that holds anything."""
    key = os.stat(directory).st_dev, int(time.monotonic()) // 60
    if (known := _renames.get(key)) is None:
        _renames.clear()
        known = _renames[key] = _try_renames(directory)
    return known


def _try_renames(directory: Path) -> bool:
    first, second = (directory / f".{os.urandom(6).hex()}.tmp" for _ in range(2))
    try:
        first.mkdir()
        # While it is empty, a mount has sent nothing to its bucket.
        first.rename(second)
        (second / "file").touch()
        second.rename(first)
    except OSError as error:
        # A directory that is full or closed to this user says nothing of its mount.
        return error.errno in NO_ROOM or not (first.exists() or second.exists())
    finally:
        for each in (first, second):
            shutil.rmtree(each, ignore_errors=True)
    return True
