"""The weighted mean of one chunk, by the kernel where it can and otherwise by its twin."""

import mmap
from collections.abc import Iterable, Iterator, Sequence

from ckptd.averaging import kernel
from ckptd.averaging.kernel import Formula, formula_of
from ckptd.averaging.pieces import Chunk, ChunkReader, Noticed
from ckptd.averaging.values import count_zeros
from ckptd.formats.dtypes import ITEM_SIZE
from ckptd.system.libraries import load_torch

# The kernel takes all inputs at once. A chunk is larger than this only if it is a whole tensor.
_MOST_AT_ONCE = 16 << 20
# Rows lie this far apart, so that the same numbers of all inputs do not compete for one set of the cache.
_GAP = 5 * 64


def _is_read_at_once(types: Sequence[str], count: int) -> bool:
    return len(types) == 2 or count * ITEM_SIZE[types[1]] * (len(types) - 1) <= _MOST_AT_ONCE


def suits_kernel(types: Sequence[str], count: int) -> bool:
    """`types` are the output's and each input's, and `count` is the size of a chunk."""
    return (
        kernel.chosen() is not None and kernel.TYPES.keys() >= set(types) and _is_read_at_once(types, count)
    )


class ChunkAverager:
    """One thread's buffer."""

    def __init__(
        self, reader: ChunkReader, weights: Sequence[float], targets_exist: bool, noticed: Noticed
    ) -> None:
        self._weights = tuple(weights)
        self._reader = reader
        self._targets_exist = targets_exist
        self._noticed = noticed
        self._buffer = memoryview(bytearray())

    def _rows(self, sizes: Sequence[int]) -> list[memoryview]:
        stride = -(-max(sizes) // 64) * 64 + _GAP
        if len(self._buffer) < stride * len(sizes):
            # Unlike a bytearray, this starts on a line of the cache.
            self._buffer = memoryview(mmap.mmap(-1, stride * len(sizes), mmap.MAP_PRIVATE))
        return [self._buffer[row * stride : row * stride + size] for row, size in enumerate(sizes)]

    def average(self, chunk: Chunk) -> memoryview:
        """The chunk's bytes in the output. They are valid until the next call."""
        formula = formula_of(chunk.types, self._weights)
        sizes = [chunk.count * ITEM_SIZE[dtype] for dtype in chunk.types]
        if not suits_kernel(chunk.types, chunk.count):
            out, row = self._rows([sizes[0], max(sizes[1:])])
            self._by_twin(chunk, formula, self._read(chunk, [row[:size] for size in sizes[1:]]), out)
            return out
        out, *rows = self._rows(sizes)
        compiled = kernel.chosen()
        assert compiled is not None
        worst = compiled.mean(formula, list(self._read(chunk, rows)), out)
        # The kernel neither keeps a NaN's payload, nor tells an overflow from an infinite input.
        if worst == "nan" or (worst and formula.is_converted):
            self._by_twin(chunk, formula, rows, out)
        elif worst:
            self._noticed.non_finite.update(piece.output.target for piece in chunk.pieces)
        return out

    def _read(self, chunk: Chunk, rows: Sequence[memoryview]) -> Iterator[memoryview]:
        for index, row in enumerate(rows, 1):
            self._reader.read(chunk, index, row)
            if index == len(rows):
                self._notice_zeros(chunk, row)
            yield row

    def _notice_zeros(self, chunk: Chunk, last_part: memoryview) -> None:
        dtype = chunk.types[-1]
        if len(chunk.pieces) > 1 and not count_zeros(last_part, dtype):
            return
        for piece, data in chunk.split(last_part):
            if count_zeros(data, dtype) > piece.count // 200:
                self._noticed.sparse.add(piece.output.target)

    def _by_twin(self, chunk: Chunk, formula: Formula, rows: Iterable[memoryview], out: memoryview) -> None:
        load_torch()
        from ckptd.averaging.twin import Mean

        targets = [piece.output.target for piece in chunk.pieces]
        mean = Mean(formula, rows)
        if formula.is_converted and self._targets_exist:
            mean.keep_finite()
        mean.round_into(out)
        if formula.is_converted and not self._targets_exist:
            lost = mean.overflowed(out, [piece.count for piece in chunk.pieces])
            self._noticed.too_large.update(
                each for each, is_lost in zip(targets, lost, strict=True) if is_lost
            )
        if mean.may_be_non_finite:
            self._noticed.non_finite.update(targets)
            if self._targets_exist:
                newest = memoryview(bytearray(len(out)))
                self._reader.read(chunk, 0, newest, checked=False)
                mean.restore_nans(out, newest)
