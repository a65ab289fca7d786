"""Reads and writes part of a view whose elements are not adjacent in the file, in bounded memory."""

import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptd.formats.common.files import Blob, read_bytes, write_at

_MAX_SPAN = 4 << 20
# A gap up to this size is cheaper to read through than to skip.
_FREE_SPAN = 32 << 10

# Part of the caller's buffer, with the offset and the strides in bytes of the same elements in the file.
_Box = tuple[NDArray[Any], int, tuple[int, ...]]


class Strided:
    def __init__(self, offset: int, dimensions: list[tuple[int, int]], item_size: int) -> None:
        """`dimensions` holds a length and a stride in elements for each axis, the outermost first."""
        dimensions = [dimension for dimension in dimensions if dimension[0] != 1] or [(1, 1)]
        self._offset = offset
        self._shape = tuple(length for length, _ in dimensions)
        self._strides = tuple(stride * item_size for _, stride in dimensions)
        self._dtype = np.dtype(f"u{item_size}" if item_size <= 8 else f"V{item_size}")

    def gather(self, blob: Blob, start: int, into: memoryview) -> None:
        for part, offset, strides in self._boxes(start, into):
            span = read_bytes(blob, offset, _span(part, strides))
            part[...] = np.ndarray(part.shape, self._dtype, span, strides=strides)

    def scatter(self, fd: int, start: int, data: memoryview) -> None:
        """Write elements to their places, and leave the bytes between them as they are."""
        for part, offset, strides in self._boxes(start, data):
            span = bytearray(_span(part, strides))
            os.preadv(fd, [span], offset)
            np.ndarray(part.shape, self._dtype, span, strides=strides)[...] = part
            write_at(fd, offset, memoryview(span))

    def _boxes(self, start: int, buffer: memoryview) -> Iterator[_Box]:
        """Cut a row-major range into rectangular parts."""
        flat = np.frombuffer(buffer, self._dtype)
        position = start // self._dtype.itemsize
        rows = [math.prod(self._shape[axis + 1 :]) for axis in range(len(self._shape))]
        while flat.size:
            index = [position // row % length for row, length in zip(rows, self._shape, strict=True)]
            axis = next(axis for axis, row in enumerate(rows) if position % row == 0 and row <= flat.size)
            count = min(self._shape[axis] - index[axis], flat.size // rows[axis])
            part = flat[: count * rows[axis]].reshape(count, *self._shape[axis + 1 :])
            offset = self._offset + sum(at * stride for at, stride in zip(index, self._strides, strict=True))
            yield from _compact(part, offset, self._strides[axis:])
            flat = flat[part.size :]
            position += part.size


def _span(part: NDArray[Any], strides: tuple[int, ...]) -> int:
    return int(part.itemsize + sum((n - 1) * stride for n, stride in zip(part.shape, strides, strict=True)))


def _compact(part: NDArray[Any], offset: int, strides: tuple[int, ...]) -> Iterator[_Box]:
    """Halve a box along its widest stride until each piece is worth one read."""
    if _span(part, strides) <= min(_MAX_SPAN, _FREE_SPAN + 16 * part.nbytes):
        yield part, offset, strides
        return
    axis = max((axis for axis, length in enumerate(part.shape) if length > 1), key=strides.__getitem__)
    half = part.shape[axis] // 2
    before = (slice(None),) * axis
    yield from _compact(part[(*before, slice(half))], offset, strides)
    yield from _compact(part[(*before, slice(half, None))], offset + half * strides[axis], strides)
