"""Compares the checksum of bytes that are read in pieces, without reading them a second time.

A rank's storage has one CRC-32, while its pieces belong to several tensors, or to a tensor with other ranks'.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from zlib_ng import zlib_ng

from ckptd.formats.common.files import Blob, read_through
from ckptd.model.errors import DamagedError
from ckptd.model.text import printable


class CheckedStorage:
    """A `Blob` that keeps the CRC of each stretch that is read from it, by any thread and in any order."""

    __slots__ = ("_blob", "_crc", "_path", "_size", "_start", "_stretches")

    def __init__(self, path: Path, blob: Blob, start: int, size: int, crc: int) -> None:
        self._path, self._blob, self._start, self._size, self._crc = path, blob, start, size, crc
        # This maps the end of each unbroken stretch to its start and its CRC.
        self._stretches: dict[int, tuple[int, int]] = {}

    @property
    def sequential(self) -> bool:
        return self._blob.sequential

    def read_into(self, offset: int, into: memoryview) -> None:
        self._blob.read_into(self._start + offset, into)
        first, crc = self._stretches.pop(offset, (offset, 0))
        stretch, end = (first, zlib_ng.crc32(into, crc)), offset + len(into)
        self._stretches[end] = min(stretch, self._stretches.get(end, stretch))

    def compare(self) -> None:
        """Read what has not been read yet, and raise `DamagedError` unless the checksum holds."""
        stretches = sorted((start, -end, crc) for end, (start, crc) in self._stretches.items())
        done = total = 0
        for start, negated_end, crc in (*stretches, (self._size, -self._size, 0)):
            if start > done:
                gap = read_through(self._blob, self._start + done, start - done)
                total, done = _joined(total, gap, start - done), start
            if start == done:
                total, done = _joined(total, crc, -negated_end - start), -negated_end
        if total != self._crc:
            raise DamagedError(f"the checksum of a tensor in {printable(self._path)} does not match")


def _joined(before: int, after: int, length: int) -> int:
    return zlib_ng.crc32_combine(before, after, length) if before and length else before ^ after


def compare_on_closing(storages: Iterable[CheckedStorage], stack: ExitStack) -> None:
    """By then the weights have been read. An output counts only once its inputs are closed."""

    def compare(failure: object, *_: object) -> None:
        for storage in () if failure else storages:
            storage.compare()

    stack.push(compare)
