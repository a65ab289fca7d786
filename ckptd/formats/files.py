"""Reading and writing at an offset. Nothing is memory-mapped: a mapped file that shrinks kills its reader."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, Self

from ckptd.formats.limits import ChangedError, CutShortError
from ckptd.model.errors import DamagedError
from ckptd.model.text import printable

BLOCK = 1 << 20


class Blob(Protocol):
    """Bytes that can be read at any offset."""

    @property
    def sequential(self) -> bool:
        """Going back is costly, so one thread should read it from start to end."""

    def read_into(self, offset: int, into: memoryview) -> None:
        """Fill all of `into`, or raise `CutShortError`."""


class InputFile:
    """A regular file, open for reading by any number of threads.

    A context manager. Unless it `may_change`, leaving it fails if the file was written to meanwhile.
    """

    sequential = False

    def __init__(self, path: Path, *, may_change: bool = False) -> None:
        self.path = path
        # Without O_NONBLOCK, opening a FIFO would wait for a writer.
        self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        status = os.fstat(self.fd)
        if not stat.S_ISREG(status.st_mode):
            os.close(self.fd)
            raise DamagedError(f"{printable(path)} is not a regular file")
        self.size = status.st_size
        self._version = None if may_change else (status.st_size, status.st_mtime_ns)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if self._version and not failure:
                status = os.fstat(self.fd)
                if (status.st_size, status.st_mtime_ns) != self._version:
                    raise ChangedError(f"{printable(self.path)} changed while it was read; try again")
        finally:
            os.close(self.fd)

    def read(self, offset: int, size: int) -> bytes:
        if offset < 0 or offset + size > self.size:
            raise CutShortError(f"it is cut short: {self.size:,} bytes of at least {offset + size:,}")
        into = bytearray(size)
        self.read_into(offset, memoryview(into))
        return bytes(into)

    def read_into(self, offset: int, into: memoryview) -> None:
        done = 0
        while done < len(into):
            count = os.preadv(self.fd, [into[done:]], offset + done)
            if not count:
                raise ChangedError(f"{printable(self.path)} shrank while it was read; try again")
            done += count


def blocks(blob: Blob, offset: int, size: int) -> Iterator[memoryview]:
    """A range, a block at a time. Each block is valid until the next."""
    buffer = memoryview(bytearray(min(size, BLOCK)))
    for done in range(0, size, BLOCK):
        block = buffer[: size - done]
        blob.read_into(offset + done, block)
        yield block


@contextmanager
def created(path: Path) -> Iterator[int]:
    """The descriptor of a new file."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        yield fd
    finally:
        os.close(fd)


def write_at(fd: int, offset: int, data: bytes | memoryview) -> None:
    done = os.pwrite(fd, data, offset)
    while done < len(data):
        done += os.pwrite(fd, data[done:], offset + done)
