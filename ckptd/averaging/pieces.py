"""Cuts tensors into chunks that stay in the processor's cache, and packs small tensors into one chunk."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from zlib_ng import zlib_ng

from ckptd.averaging.checksums import Checksums
from ckptd.formats.dtypes import FLOATS, ITEM_SIZE
from ckptd.formats.tensors import Tensor
from ckptd.model.errors import DamagedError

# A chunk holds at most this many numbers, and a thread takes this many times as many in a row.
CHUNK = 1 << 18
RUN = 8
# A chunk of all the inputs together has about this many bytes.
_IN_CACHE = 1 << 21


class OutputTensor:
    """An output tensor: the weighted mean of its parts or, with none, a copy of itself."""

    __slots__ = ("access", "count", "offset", "parts", "target", "types")

    def __init__(self, target: Tensor, parts: Sequence[Tensor], offset: int = 0) -> None:
        self.target = target
        self.parts = parts
        # Where it goes in the output file.
        self.offset = offset
        # The real types of the target and the parts, and how many such numbers each has. A copy is of bytes.
        self.types = tuple([FLOATS[tensor.dtype] for tensor in (target, *parts)]) if parts else ("uint8",)
        self.count = target.nbytes // ITEM_SIZE[self.types[0]]
        ways = {tensor.access for tensor in parts or (target,)}
        self.access = next(way for way in ("whole", "sequential", "random") if way in ways)

    @property
    def chunk_size(self) -> int:
        """How many of its numbers to read at once."""
        return max(self.count, 1) if self.access == "whole" else _chunk_size(self.types)

    def tensor(self, index: int) -> Tensor:
        return self.parts[index - 1] if index else self.target


def _chunk_size(types: Sequence[str]) -> int:
    if len(types) == 1:
        return CHUNK * 4
    fitting = _IN_CACHE // (ITEM_SIZE[types[-1]] * (len(types) - 1))
    return min(CHUNK, 1 << max(10, fitting.bit_length() - 1))


class Piece(Struct, gc=False):
    """A range of a output's numbers."""

    output: OutputTensor
    start: int
    count: int


class Chunk(Struct, gc=False):
    """Pieces of the same types, which lie side by side in a buffer."""

    types: tuple[str, ...]
    pieces: list[Piece]
    count: int

    def split(self, data: memoryview) -> Iterator[tuple[Piece, memoryview]]:
        """Each piece with its share of a buffer that holds the chunk."""
        size, at = len(data) // self.count, 0
        for piece in self.pieces:
            yield piece, data[at : (at := at + piece.count * size)]


def runs(outputs: Iterable[OutputTensor]) -> Iterator[list[Chunk]]:
    """Work for one thread at a time: some chunks of one large tensor, or one chunk of small ones."""
    filling: dict[tuple[str, ...], Chunk] = {}
    for output in outputs:
        types, count = output.types, output.count
        size = _chunk_size(types)
        if count <= size // 2 and output.access != "sequential":
            if types in filling and filling[types].count + count > size:
                yield [filling.pop(types)]
            if count:
                chunk = filling.setdefault(types, Chunk(types, [], 0))
                chunk.pieces.append(Piece(output, 0, count))
                chunk.count += count
            continue
        size = output.chunk_size
        length = max(size, CHUNK * RUN)
        for first in range(0, count, length):
            starts = range(first, min(count, first + length), size)
            pieces = (Piece(output, start, min(size, count - start)) for start in starts)
            yield [Chunk(types, [piece], piece.count) for piece in pieces]
    yield from ([chunk] for chunk in filling.values())


class Noticed(Struct):
    """The output's tensors that are worth a second look, as seen while their bytes were in the cache."""

    # The mean may hold a value that is not finite.
    non_finite: set[Tensor] = set()
    # The mean is beyond the range of the type that the output was asked to have.
    too_large: set[Tensor] = set()
    # The last part may have zeros enough to be pruned.
    sparse: set[Tensor] = set()


class ChecksumError(DamagedError):
    """It carries the tensor, so that a caller who knows the inputs can name it and its file."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__("the checksum of a tensor does not match")
        self.tensor = tensor


class ChunkReader:
    """Reads chunks for any number of threads, and checks their CRCs while the bytes are in the cache."""

    def __init__(self) -> None:
        self._checksums: Checksums[tuple[OutputTensor, int]] = Checksums()

    def read(self, chunk: Chunk, index: int, into: memoryview, checked: bool = True) -> None:
        """Read a chunk of the targets (0), or of one part (from 1)."""
        size = ITEM_SIZE[chunk.types[index]]
        at = 0
        for piece in chunk.pieces:
            tensor = piece.output.tensor(index)
            data = into[at : at + piece.count * size]
            at += len(data)
            tensor.read(piece.start * size, data)
            if tensor.crc is None or not checked:
                continue
            if piece.count < piece.output.count:
                self._checksums.add((piece.output, index), piece.start * size, data)
            elif zlib_ng.crc32(data) != tensor.crc:
                raise ChecksumError(tensor)

    def finish(self) -> None:
        """Check the tensors that took several chunks, all of which must have been read."""
        for (output, index), crc in self._checksums.finish().items():
            if crc != output.tensor(index).crc:
                raise ChecksumError(output.tensor(index))
