"""Puts a tensor together from the chunks that the ranks saved."""

import math
from bisect import bisect_right
from functools import partial
from itertools import accumulate
from typing import Any

from ckptd.formats.dcp.metadata import SavedChunk, SavedItem
from ckptd.formats.files import InputFile
from ckptd.formats.pytorch.containers import Container, open_container
from ckptd.formats.pytorch.source import TorchSource
from ckptd.formats.tensors import LoadedTensor, Tensor
from ckptd.model.errors import DamagedError


class ChunkFile(InputFile):
    """One chunk as a file of its own. It borrows the descriptor, so it is never closed."""

    def __init__(self, file: InputFile, chunk: SavedChunk) -> None:
        self.path, self.fd, self.size = file.path, file.fd, chunk.length
        self._file, self._start = file, chunk.start

    def read_into(self, offset: int, into: memoryview) -> None:
        self._file.read_into(self._start + offset, into)


class Stacked(Tensor, eq=False, kw_only=True):
    """Split along its first axis, as FSDP splits, so its bytes are those of its parts in turn."""

    parts: list[Tensor]
    starts: list[int]

    def read(self, start: int, into: memoryview) -> None:
        at = bisect_right(self.starts, start) - 1
        while into:
            inside = start - self.starts[at]
            size = min(len(into), self.parts[at].nbytes - inside)
            self.parts[at].read(inside, into[:size])
            into, start, at = into[size:], start + size, at + 1


def open_chunk(file: ChunkFile) -> Container:
    container = open_container(file)
    if container.missing:
        raise DamagedError(f"one of its chunks is damaged ({container.missing})")
    return container


def assemble(name: str, item: SavedItem, files: dict[str, InputFile]) -> Tensor:
    parts = [_part(name, item, chunk, ChunkFile(files[chunk.file], chunk)) for chunk in item.chunks]
    if sum(part.nbytes for part in parts) != item.nbytes:
        raise DamagedError(f"the chunks of {name!r} do not add up to its shape")
    if len(parts) == 1:
        return parts[0]
    dtype = item.dtype or ""
    rows = list(accumulate((chunk.sizes[0] for chunk in item.chunks), initial=0))
    if all(
        chunk.sizes[1:] == item.shape[1:] and chunk.offsets[0] == row
        for chunk, row in zip(item.chunks, rows, strict=False)
    ):
        starts = list(accumulate((part.nbytes for part in parts), initial=0))
        return Stacked(dtype=dtype, shape=item.shape, parts=parts, starts=starts)
    return LoadedTensor(dtype=dtype, shape=item.shape, load=partial(_tile, item, parts))


def _part(name: str, item: SavedItem, chunk: SavedChunk, file: ChunkFile) -> Tensor:
    tensors = list(TorchSource(open_chunk(file), ()).tensors.values())
    ends = [offset + size for offset, size in zip(chunk.offsets, chunk.sizes, strict=False)]
    if (
        [(tensor.dtype, tensor.shape, tensor.encoding) for tensor in tensors]
        != [(item.dtype, chunk.sizes, "")]
        or not len(chunk.offsets) == len(chunk.sizes) == len(item.shape)
        or any(end > length for end, length in zip(ends, item.shape, strict=True))
    ):
        raise DamagedError(f"a chunk of {name!r} is not what the metadata describes")
    return tensors[0].arranged(())


def _tile(item: SavedItem, parts: list[Tensor]) -> Any:
    import numpy as np

    element = f"V{item.nbytes // math.prod(item.shape)}"
    whole = np.zeros(item.shape, element)
    for chunk, part in zip(item.chunks, parts, strict=True):
        box = tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))
        whole[box] = np.frombuffer(part.read_all(), element).reshape(chunk.sizes)
    return whole
