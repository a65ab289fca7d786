"""Reading and writing at an offset. Nothing is memory-mapped: a mapped file that shrinks kills its reader."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Protocol, Self

from zlib_ng import zlib_ng

from ckptd.formats.limits import ChangedError, CutShortError
from ckptd.model.errors import DamagedError
from ckptd.model.text import printable

BLOCK = 1 << 20
# Reads of this size are of tensor data, and tell whether a file is in the page cache.
_BULK = 1 << 17
# A file counts as uncached (cold) only if the pages this much further on are missing too.
_SAMPLES = (3 << 20, 11 << 20, 23 << 20)
# A cold file's pages are dropped from the cache once its readers are this far past them.
_BEHIND = 32 << 20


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
    A file that was not in the page cache does not stay there, where it would push out a training job's data.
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
        # A Python built against an old C library, as conda's is, cannot ask what is cached.
        self._probing = hasattr(os, "RWF_NOWAIT")
        self._cold = False
        self._released = 0
        self._version = None if may_change else (status.st_size, status.st_mtime_ns)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if self._cold:
                os.posix_fadvise(self.fd, 0, 0, os.POSIX_FADV_DONTNEED)
            if self._version and not failure:
                status = os.fstat(self.fd)
                if (status.st_size, status.st_mtime_ns) != self._version:
                    raise ChangedError(f"{printable(self.path)} changed while it was read; try again")
        finally:
            os.close(self.fd)

    def read(self, offset: int, size: int) -> bytes:
        if offset < 0 or offset + size > self.size:
            raise CutShortError(f"it is cut short: {self.size:,} bytes of at least {offset + size:,}")
        return read_bytes(self, offset, size)

    def read_into(self, offset: int, into: memoryview) -> None:
        done = 0
        if self._probing and len(into) >= _BULK:
            done = self._read_cached(offset, into)
            if done < len(into) and self._probing and self._is_cold_after(offset + done):
                self._probing, self._cold = False, True
        elif self._cold and offset - self._released > 2 * _BEHIND:
            self._released = offset - _BEHIND
            os.posix_fadvise(self.fd, 0, self._released, os.POSIX_FADV_DONTNEED)
        while done < len(into):
            count = os.preadv(self.fd, [into[done:]], offset + done)
            if not count:
                raise ChangedError(f"{printable(self.path)} shrank while it was read; try again")
            done += count

    def _read_cached(self, offset: int, into: memoryview) -> int:
        """Read only as far as the page cache goes."""
        try:
            return os.preadv(self.fd, [into], offset, os.RWF_NOWAIT)
        except BlockingIOError:
            return 0
        except OSError:  # this file system cannot tell; a real fault comes again from the plain read
            self._probing = False
            return 0

    def _is_cold_after(self, offset: int) -> bool:
        byte = memoryview(bytearray(1))
        samples = [offset + distance for distance in _SAMPLES if offset + distance < self.size]
        return bool(samples) and not any(self._read_cached(sample, byte) for sample in samples)


def read_bytes(blob: Blob, offset: int, size: int) -> bytes:
    data = bytearray(size)
    blob.read_into(offset, memoryview(data))
    return bytes(data)


def blocks(blob: Blob, offset: int, size: int) -> Iterator[memoryview]:
    """A range, a block at a time. Each block is valid until the next."""
    buffer = memoryview(bytearray(min(size, BLOCK)))
    for done in range(0, size, BLOCK):
        block = buffer[: size - done]
        blob.read_into(offset + done, block)
        yield block


def read_through(blob: Blob, offset: int, size: int) -> int:
    """Read a range, which can fail even where there is no checksum to compare. Returns its CRC-32."""
    return reduce(lambda crc, block: zlib_ng.crc32(block, crc), blocks(blob, offset, size), 0)


def is_file_name(name: str) -> bool:
    """Whether a name from an index stays inside the index's directory."""
    return name not in ("", ".", "..") and "/" not in name and name.isprintable() and len(name.encode()) < 256


def require_size(path: Path, least: int) -> None:
    if not path.is_file():
        raise CutShortError(f"{printable(path.name)} is missing")
    if (size := path.stat().st_size) < least:
        raise CutShortError(f"{printable(path.name)} is cut short: {size:,} bytes of at least {least:,}")


@contextmanager
def created(path: Path) -> Iterator[int]:
    """The descriptor of a new file."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        yield fd
    finally:
        os.close(fd)


def reserve(fd: int, size: int) -> None:
    """Allocate a file's blocks ahead, which makes writing faster. Where that fails, the writes will tell."""
    import ctypes

    # Not `os.posix_fallocate`: on a file system that cannot do this, that one writes to every block instead.
    ctypes.CDLL(None).fallocate(fd, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def write_at(fd: int, offset: int, data: bytes | memoryview) -> None:
    done = os.pwrite(fd, data, offset)
    while done < len(data):
        done += os.pwrite(fd, data[done:], offset + done)
