"""Pruning with no stored mask shows only in the values: each save keeps the zeros of the one before.

The mean would bring back every weight that was pruned after the oldest input.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ckptd.averaging.arrays import ComputedTensor, Numbers, bits, ranges, size_of
from ckptd.formats.common.tensors import Tensor

# A pruned tensor has at least this share of zeros, and more than one.
_LEAST_SHARE = 0.01
# Up to this share of a float16 tensor is zero by chance, and need not stay zero.
_CHANCE_SHARE = 1e-4


def _non_zero(tensor: Tensor, start: int, count: int) -> Numbers:
    # The shift drops the sign, since multiplying by a mask leaves -0.
    values = bits(tensor, start, count)
    return np.left_shift(values, 1, out=values).astype(bool)


def _count_zeros(tensor: Tensor) -> int:
    return sum(count - int(np.count_nonzero(_non_zero(tensor, at, count))) for at, count in ranges(tensor))


def has_zeros(tensor: Tensor) -> bool:
    return _count_zeros(tensor) > _CHANCE_SHARE * size_of(tensor)


def keeps_zeros(history: Sequence[Tensor]) -> bool:
    """Whether each of these saves of one tensor, oldest first, keeps the zeros of the one before."""
    for earlier, later in pairwise(history):
        regrown = 0
        for start, count in ranges(earlier, later):
            regrown += int(
                np.count_nonzero(_non_zero(later, start, count) & ~_non_zero(earlier, start, count))
            )
            if regrown > _CHANCE_SHARE * size_of(later):
                return False
    return True


def is_pruned(history: Sequence[Tensor]) -> bool:
    size = size_of(history[-1])
    return (
        size > 2 and max(2, _LEAST_SHARE * size) <= _count_zeros(history[-1]) < size and keeps_zeros(history)
    )


def with_zeros_of(newest: Tensor, part: Tensor) -> Tensor:
    """`part`, with zeros wherever `newest` has them."""

    def compute(start: int, count: int) -> Numbers:
        values = bits(part, start, count)
        values[~_non_zero(newest, start, count) & (values << 1).astype(bool)] = 0
        return values

    return ComputedTensor(dtype=part.dtype, shape=part.shape, compute=compute, sources=(part, newest))


def zeros_of(tensor: Tensor) -> Tensor:
    """One byte an element that is zero where the tensor is, which can stand for it in a history."""

    def compute(start: int, count: int) -> Numbers:
        return _non_zero(tensor, start, count).view(np.uint8)

    return ComputedTensor(dtype="uint8", shape=tensor.shape, compute=compute, sources=[tensor])
