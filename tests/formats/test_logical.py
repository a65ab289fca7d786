"""Tensors from pieces, and checksums from pieces."""

import itertools
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckptd.formats.common.checked import CheckedStorage
from ckptd.formats.common.logical import tiled
from ckptd.formats.common.tensors import StoredTensor
from ckptd.model.errors import DamagedError


class Bytes:
    sequential = False

    def __init__(self, data):
        self.data, self.read = data, 0

    def read_into(self, offset, into):
        into[:] = self.data[offset : offset + len(into)]
        self.read += len(into)


def piece(whole, corner, sizes):
    part = whole[tuple(slice(at, at + size) for at, size in zip(corner, sizes, strict=True))]
    return corner, StoredTensor(dtype="int32", shape=part.shape, blob=Bytes(part.tobytes()), offset=0)


def boxes(draw, corner, sizes, depth=4):
    """A box, cut in two again and again."""
    axis = draw(st.integers(0, len(sizes) - 1))
    if not depth or not 0 < (cut := draw(st.integers(0, sizes[axis]))) < sizes[axis]:
        return [(corner, sizes)]

    def changed(values, value):
        return (*values[:axis], value, *values[axis + 1 :])

    first = boxes(draw, corner, changed(sizes, cut), depth - 1)
    return first + boxes(
        draw, changed(corner, corner[axis] + cut), changed(sizes, sizes[axis] - cut), depth - 1
    )


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4).map(tuple), st.data())
def test_any_range_of_any_tiling_reads_as_the_whole_does(shape, data):
    whole = np.arange(np.prod(shape), dtype="int32").reshape(shape)
    tensor = tiled("w", shape, [piece(whole, *box) for box in boxes(data.draw, (0,) * len(shape), shape)])
    start = data.draw(st.integers(0, whole.size))
    end = data.draw(st.integers(start, whole.size))
    tensor.read(4 * start, found := memoryview(bytearray(4 * (end - start))))
    assert found == whole.ravel()[start:end].tobytes()


def test_pieces_count_only_if_they_cover_each_element_once():
    whole = np.zeros((3, 2), "int32")
    spans = [[(at, size) for at in range(n) for size in range(1, n - at + 1)] for n in whole.shape]
    every = [tuple(zip(*box, strict=True)) for box in itertools.product(*spans)]
    for chosen in (each for count in (1, 2, 3) for each in itertools.combinations(every, count)):
        covered = np.zeros(whole.shape)
        for (row, column), (rows, columns) in chosen:
            covered[row : row + rows, column : column + columns] += 1
        pieces = [piece(whole, *box) for box in chosen]
        if (covered == 1).all():
            assert tiled("w", whole.shape, pieces).read_all() == whole.tobytes()
        else:
            with pytest.raises(DamagedError, match="pieces of 'w'"):
                tiled("w", whole.shape, pieces)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 12)), max_size=12), st.integers(0, 39))
def test_a_checksum_holds_or_fails_whatever_was_read_before(reads, flipped):
    data = bytes(range(40))
    damaged = bytes(byte ^ (at == flipped) for at, byte in enumerate(data))
    sound, unsound = (
        CheckedStorage(Path("rank"), Bytes(b"x" + each), 1, 40, zlib.crc32(data)) for each in (data, damaged)
    )
    for (start, size), storage in itertools.product(reads, (sound, unsound)):
        storage.read_into(start, memoryview(bytearray(min(size, 40 - start))))
    sound.compare()
    with pytest.raises(DamagedError):
        unsound.compare()
