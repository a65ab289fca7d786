"""Cuts tensors into chunks that fit the processor's cache, and packs small tensors into one chunk."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from ckptd.formats.dtypes import FLOATS, ITEM_SIZE
from ckptd.formats.tensors import Tensor

# Numbers in a chunk, and chunks that one thread takes in a row.
CHUNK = 1 << 16
RUN = 16


class Recipe(Struct, eq=False, gc=False):
    """An output tensor: the weighted mean of its parts or, with none, a copy of itself."""

    target: Tensor
    parts: tuple[Tensor, ...]
    # Where it goes in the output file.
    offset: int = 0

    @property
    def types(self) -> tuple[str, ...]:
        """The real types of the target and the parts. A copy is counted in bytes."""
        return (
            tuple(FLOATS[tensor.dtype] for tensor in (self.target, *self.parts)) if self.parts else ("uint8",)
        )

    @property
    def access(self) -> set[str]:
        return {tensor.access for tensor in self.parts or (self.target,)}


class Piece(Struct, gc=False):
    """A range of a recipe's numbers."""

    recipe: Recipe
    start: int
    count: int


class Chunk(Struct, gc=False):
    """Pieces of the same types, which lie side by side in a buffer."""

    types: tuple[str, ...]
    pieces: list[Piece]
    count: int


def runs(recipes: Iterable[Recipe]) -> Iterator[list[Chunk]]:
    """Work for one thread at a time: some chunks of one large tensor, or one chunk of small ones."""
    filling: dict[tuple[str, ...], Chunk] = {}
    for recipe in recipes:
        types, access = recipe.types, recipe.access
        count = recipe.target.nbytes // ITEM_SIZE[types[0]]
        size = CHUNK if recipe.parts else CHUNK * 8
        if count <= size // 2 and "sequential" not in access:
            if types in filling and filling[types].count + count > size:
                yield [filling.pop(types)]
            if count:
                chunk = filling.setdefault(types, Chunk(types, [], 0))
                chunk.pieces.append(Piece(recipe, 0, count))
                chunk.count += count
            continue
        if "whole" in access:
            size = max(count, 1)
        for first in range(0, count, size * RUN):
            starts = range(first, min(count, first + size * RUN), size)
            pieces = (Piece(recipe, start, min(size, count - start)) for start in starts)
            yield [Chunk(types, [piece], piece.count) for piece in pieces]
    yield from ([chunk] for chunk in filling.values())


def read(chunk: Chunk, index: int, into: memoryview) -> None:
    """Read a chunk of the targets (0), or of one part (from 1)."""
    size = ITEM_SIZE[chunk.types[index]]
    at = 0
    for piece in chunk.pieces:
        tensor = piece.recipe.parts[index - 1] if index else piece.recipe.target
        end = at + piece.count * size
        tensor.read(piece.start * size, into[at:end])
        at = end
