"""The weighted mean of one chunk."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from ckptd.averaging import pooling
from ckptd.averaging.pieces import CHUNK, Chunk, ChunkReader, Noticed
from ckptd.formats.dtypes import ITEM_SIZE


@contextmanager
def single_threaded() -> Iterator[None]:
    """The engine's threads each work on a chunk of their own, which torch's threads would only disturb."""
    # An older torch sets up NumPy at its first use, and deadlocks if two threads get there together.
    torch.empty(0, device="cpu").numpy()
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class ChunkAverager:
    """One thread's buffers.

    The sum is taken one size wider than the inputs, and no narrower than the output, so its error is far
    below their precision: a value that is the same in every input rounds back to itself. float64 has no wider
    type, and is held between the least and the greatest input instead.
    """

    def __init__(
        self,
        reader: ChunkReader,
        weights: Sequence[float],
        targets_exist: bool,
        noticed: Noticed,
        capacity: int = CHUNK,
    ) -> None:
        # Equal weights become a power of two, so that their mean is a plain sum, divided once. They add up
        # to at most 1, so that no sum overflows. None is 0 in float32, which would turn infinity into NaN.
        largest = max(weights)
        scale = 2.0 ** -math.ceil(math.log2(math.fsum(weight / largest for weight in weights)))
        self._factors = [weight / largest * scale for weight in weights]
        self._total = math.fsum(self._factors)
        self._equal = min(weights) == largest
        self._reader = reader
        self._targets_exist = targets_exist
        self._capacity = capacity
        self._noticed = noticed
        self._buffers: dict[tuple[str, str], tuple[torch.Tensor, memoryview]] = {}

    def _buffer(self, purpose: str, dtype: str, count: int, rows: int = 1) -> tuple[torch.Tensor, memoryview]:
        if (purpose, dtype) not in self._buffers:
            raw = torch.empty(rows * self._capacity * ITEM_SIZE[dtype], dtype=torch.uint8, device="cpu")
            self._buffers[purpose, dtype] = raw.view(getattr(torch, dtype)), raw.numpy().data
        numbers, data = self._buffers[purpose, dtype]
        if count == self._capacity:
            return numbers, data
        return numbers[: rows * count], data[: rows * count * ITEM_SIZE[dtype]]

    def average(self, chunk: Chunk) -> memoryview:
        """The chunk's bytes in the output. They are valid until the next call."""
        if self._equal and self._capacity == CHUNK and pooling.suits(chunk.types):
            rows = self._read_all(chunk)
            return pooling.mean(rows, chunk.count, chunk.types[0]) or self._mean(
                chunk, rows[:, : chunk.count]
            )
        return self._mean(chunk, self._read_each(chunk))

    def _read_all(self, chunk: Chunk) -> torch.Tensor:
        dtype, inputs = chunk.types[0], len(self._factors)
        padded = chunk.count + -chunk.count % pooling.LANES
        numbers, data = self._buffer("rows", dtype, padded, inputs)
        for row in range(inputs):
            self._reader.read(chunk, row + 1, data[row * padded * ITEM_SIZE[dtype] :])
        self._notice_zeros(chunk, data[(inputs - 1) * padded * ITEM_SIZE[dtype] :])
        return numbers.view(inputs, padded)

    def _read_each(self, chunk: Chunk) -> Iterator[torch.Tensor]:
        for index, dtype in enumerate(chunk.types[1:], 1):
            numbers, data = self._buffer("narrow", dtype, chunk.count)
            self._reader.read(chunk, index, data)
            if index == len(self._factors):
                self._notice_zeros(chunk, data)
            yield numbers

    def _notice_zeros(self, chunk: Chunk, last_part: memoryview) -> None:
        bits = np.frombuffer(last_part, f"<u{ITEM_SIZE[chunk.types[-1]]}", chunk.count)
        # Doubling drops the sign of -0. One small tensor among many may have all the zeros.
        zeros = chunk.count - np.count_nonzero(bits + bits)
        if zeros > (chunk.count // 200 if len(chunk.pieces) == 1 else 0):
            self._noticed.sparse.update(piece.output.target for piece in chunk.pieces)

    def _mean(self, chunk: Chunk, inputs: Iterable[torch.Tensor]) -> memoryview:
        target, *parts = chunk.types
        count = chunk.count
        wide = "float64" if "float32" in chunk.types or "float64" in chunk.types else "float32"
        total, _ = self._buffer("total", wide, count)
        widened, _ = self._buffer("widened", wide, count)
        bounded = "float64" in parts and len(parts) > 1
        least = torch.finfo(total.dtype).tiny
        for index, (narrow, factor) in enumerate(zip(inputs, self._factors, strict=True)):
            numbers = narrow if narrow.dtype == total.dtype else widened.copy_(narrow)
            if bounded:
                self._track_bounds(numbers, first=not index)
            if not index:
                torch.mul(numbers, max(factor, least), out=total)
            elif self._equal and numbers is widened:
                total.add_(numbers, alpha=factor)
            else:
                # `add_` with `alpha` rounds once on some processors and twice on others. That makes no
                # difference only above, where a widened number times a power of two is exact.
                total.add_(torch.mul(numbers, max(factor, least), out=widened))
        if self._total != 1:
            total.div_(self._total)
        if bounded:
            # `clamp_` would pick between 0 and -0 differently on different processors.
            low, high = self._buffer("low", wide, count)[0], self._buffer("high", wide, count)[0]
            torch.where(total < low, low, torch.where(total > high, high, total), out=total)
        is_converted = any(dtype != target for dtype in parts)
        if is_converted and self._targets_exist:
            _keep_finite(total, getattr(torch, target))
        result, data = self._buffer("narrow", target, count)
        result.copy_(_rounded_to_odd(total) if wide == "float64" and ITEM_SIZE[target] < 4 else total)
        if is_converted and not self._targets_exist and ITEM_SIZE[target] < ITEM_SIZE[wide]:
            self._notice_overflow(chunk, total, result)
        if not math.isfinite(total.sum()):
            self._noticed.non_finite.update(piece.output.target for piece in chunk.pieces)
            if self._targets_exist:
                self._restore_nans(chunk, total, result)
        return data

    def _notice_overflow(self, chunk: Chunk, total: torch.Tensor, result: torch.Tensor) -> None:
        if float(total.abs().max()) <= torch.finfo(result.dtype).max:
            return
        lost = result.to(total.dtype).isinf() & total.isfinite()
        overflowed = torch.split(lost, [piece.count for piece in chunk.pieces])
        pieces = zip(chunk.pieces, overflowed, strict=True)
        self._noticed.too_large.update(piece.output.target for piece, each in pieces if each.any())

    def _track_bounds(self, numbers: torch.Tensor, first: bool) -> None:
        low, high = (self._buffer(purpose, "float64", len(numbers))[0] for purpose in ("low", "high"))
        torch.minimum(numbers if first else low, numbers, out=low)
        torch.maximum(numbers if first else high, numbers, out=high)

    def _restore_nans(self, chunk: Chunk, total: torch.Tensor, result: torch.Tensor) -> None:
        """Arithmetic loses the sign and the payload of a NaN, so those come from the newest input."""
        newest, data = self._buffer("newest", chunk.types[0], chunk.count)
        self._reader.read(chunk, 0, data, checked=False)
        both = total.isnan() & newest.to(total.dtype).isnan()
        bits = getattr(torch, f"int{8 * result.element_size()}")
        result.view(bits)[both] = newest.view(bits)[both]


def _rounded_to_odd(total: torch.Tensor) -> torch.Tensor:
    """float64 as float32, in such a way that rounding it to a narrower type is as good as rounding only once.

    torch goes through float32 itself, and its first rounding can land on a tie that the second then breaks.
    """
    nearest = total.float()
    widened, bits = nearest.double(), nearest.view(torch.int32)
    bits -= (widened.abs() > total.abs()).int()
    bits |= (widened != total).int()
    return nearest


def _keep_finite(total: torch.Tensor, dtype: torch.dtype) -> None:
    """An older input may have had a type with a wider range than the output's."""
    limits = torch.finfo(dtype)
    if limits.max < torch.finfo(total.dtype).max:
        torch.where(total.isinf(), total, total.clamp(limits.min, limits.max), out=total)
