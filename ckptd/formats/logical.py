"""A logical tensor has a full shape, and is read from the pieces in which several ranks saved it."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, combinations, pairwise
from typing import Literal

from ckptd.formats.dtypes import ITEM_SIZE
from ckptd.formats.tensors import Shape, Tensor
from ckptd.model.errors import DamagedError

# A row-major tensor, and the index in the whole at which it starts.
Tile = tuple[Shape, Tensor]


class _Composed(Tensor, eq=False, kw_only=True):
    parts: Sequence[Tensor]

    @property
    def access(self) -> Literal["random", "sequential"]:
        return "random" if all(part.access == "random" for part in self.parts) else "sequential"


class _Chained(_Composed, eq=False, kw_only=True):
    """Its bytes are those of its parts in turn, from byte `skipped` on."""

    starts: Sequence[int]
    skipped: int = 0

    def read(self, start: int, into: memoryview) -> None:
        start += self.skipped
        at = bisect_right(self.starts, start) - 1
        while into:
            inside = start - self.starts[at]
            size = min(len(into), self.parts[at].nbytes - inside)
            self.parts[at].read(inside, into[:size])
            into, start, at = into[size:], start + size, at + 1


def chained(parts: Sequence[Tensor], shape: Shape, skipped: int = 0) -> Tensor:
    """A tensor cut from the elements of `parts`, laid end to end. The caller knows that there are enough."""
    dtype = parts[0].dtype
    parts = [part for part in parts if part.nbytes]
    starts = list(accumulate((part.nbytes for part in parts), initial=0))
    return _Chained(dtype=dtype, shape=shape, parts=parts, starts=starts, skipped=skipped * ITEM_SIZE[dtype])


class _Tiled(_Composed, eq=False, kw_only=True):
    """Split along other axes than the first."""

    offsets: Sequence[Shape]

    def read(self, start: int, into: memoryview) -> None:
        import numpy as np

        size = ITEM_SIZE[self.dtype]
        whole, first = np.frombuffer(into, f"V{size}"), start // size
        for offsets, part in zip(self.offsets, self.parts, strict=True):
            # The elements of a part that fall in a range of the whole are themselves a range of the part.
            low, high = (self._count_before(at, offsets, part.shape) for at in (first, first + len(whole)))
            if high > low:
                data = bytearray((high - low) * size)
                part.read(low * size, memoryview(data))
                inside = np.unravel_index(np.arange(low, high), part.shape)
                index = [each + offset for each, offset in zip(inside, offsets, strict=True)]
                whole[np.ravel_multi_index(index, self.shape) - first] = np.frombuffer(data, whole.dtype)

    def _count_before(self, position: int, offsets: Shape, sizes: Shape) -> int:
        """How many of a part's elements come before this position in the whole."""
        count = 0
        for axis, (offset, size) in enumerate(zip(offsets, sizes, strict=True)):
            index, position = divmod(position, math.prod(self.shape[axis + 1 :]))
            count += min(max(index - offset, 0), size) * math.prod(sizes[axis + 1 :])
            if not offset <= index < offset + size:
                break
        return count


def tiled(name: str, shape: Shape, pieces: Iterable[Tile]) -> Tensor:
    """Raises unless the pieces cover each element exactly once. Of replicas, the first is read."""
    pieces = list(pieces)
    unique = {(offsets, part.shape): part for offsets, part in reversed(pieces) if part.nbytes}
    boxes = sorted(unique)
    parts, dtype = [unique[box] for box in boxes], pieces[0][1].dtype
    is_by_rows = all(sizes[1:] == shape[1:] for _, sizes in boxes)
    fits = all(
        len(offsets) == len(sizes) == len(shape)
        and all(0 <= at <= length - size for at, size, length in zip(offsets, sizes, shape, strict=True))
        for offsets, sizes in boxes
    )
    if (
        not fits
        or any(part.dtype != dtype for part in parts)
        or sum(math.prod(sizes) for _, sizes in boxes) != math.prod(shape)
        or any(_overlap(*pair) for pair in (pairwise(boxes) if is_by_rows else combinations(boxes, 2)))
    ):
        raise DamagedError(f"the ranks' pieces of {name!r} do not add up to its shape {list(shape)}")
    if len(parts) == 1:
        return parts[0]
    if is_by_rows:
        return chained(parts or [pieces[0][1]], shape)
    return _Tiled(dtype=dtype, shape=shape, parts=parts, offsets=[offsets for offsets, _ in boxes])


def _overlap(first: tuple[Shape, Shape], second: tuple[Shape, Shape]) -> bool:
    return all(a < b + n and b < a + m for a, m, b, n in zip(*first, *second, strict=True))
