"""Puts a tensor together from the chunks that the ranks saved."""

from ckptd.formats.dcp.metadata import SavedChunk, SavedItem
from ckptd.formats.files import InputFile
from ckptd.formats.logical import tiled
from ckptd.formats.pytorch.containers import Container, open_container
from ckptd.formats.pytorch.source import TorchSource
from ckptd.formats.tensors import Tensor
from ckptd.model.errors import DamagedError


class ChunkFile(InputFile):
    """One chunk as a file of its own. It borrows the descriptor, so it is never closed."""

    def __init__(self, file: InputFile, chunk: SavedChunk) -> None:
        self.path, self.fd, self.size = file.path, file.fd, chunk.length
        self._file, self._start = file, chunk.start

    def read_into(self, offset: int, into: memoryview) -> None:
        self._file.read_into(self._start + offset, into)


def open_chunk(file: ChunkFile) -> Container:
    container = open_container(file)
    if container.missing:
        raise DamagedError(f"one of its chunks is damaged ({container.missing})")
    return container


def assemble(name: str, item: SavedItem, files: dict[str, InputFile]) -> Tensor:
    parts = [_part(name, item, chunk, ChunkFile(files[chunk.file], chunk)) for chunk in item.chunks]
    return tiled(name, item.shape, zip((chunk.offsets for chunk in item.chunks), parts, strict=True))


def _part(name: str, item: SavedItem, chunk: SavedChunk, file: ChunkFile) -> Tensor:
    tensors = list(TorchSource(open_chunk(file), ()).tensors.values())
    if [(each.dtype, each.shape, each.encoding) for each in tensors] != [(item.dtype, chunk.sizes, "")]:
        raise DamagedError(f"a chunk of {name!r} is not what the metadata describes")
    return tensors[0].arranged(())
