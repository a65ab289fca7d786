"""Linux's calls on files: reflinks and leases."""

import fcntl
import shutil
import signal
from typing import BinaryIO

# From linux/fs.h: share the blocks until one of the two files changes.
_FICLONE = 0x40049409


def copy_contents(reader: BinaryIO, writer: BinaryIO) -> None:
    """By reflink where the file system has that."""
    try:
        fcntl.ioctl(writer.fileno(), _FICLONE, reader.fileno())
    except OSError:
        shutil.copyfileobj(reader, writer, 1 << 20)


def is_open_elsewhere(fd: int) -> bool:
    """Linux refuses a write lease on a file that anyone else has open. False where leases cannot be had."""
    try:
        # An open in this instant signals the holder, and the default signal would kill it.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
