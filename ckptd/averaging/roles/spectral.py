"""Spectral norm divides a weight W by u·Wv, where u and v are unit vectors that are stored beside it.

The mean of unit vectors is shorter than they are, and the layer's output would grow by as much.
"""

import math
import re
from collections.abc import Callable

import numpy as np

from ckptd.averaging.arrays import Numbers, holding, numbers, size_of
from ckptd.averaging.roles.neighbours import Neighbours, is_real
from ckptd.averaging.values import are_equal
from ckptd.formats.common.tensors import Tensor

_MAX_ITERATIONS = 300
_TOLERANCE = 1e-7
_PARAMETRIZED = re.compile(r"(.*parametrizations\.[^.]+\.)(\d+)\.")


def is_vector(name: str, model: Neighbours) -> bool:
    stem = name[:-2]
    if (
        not name.endswith(("_u", "_v"))
        or f"{stem}_u" not in model.tensors
        or f"{stem}_v" not in model.tensors
    ):
        return False
    return bool(_PARAMETRIZED.fullmatch(stem) or _weight_name(stem, model))


def _weight_name(stem: str, model: Neighbours) -> str | None:
    """None for a later parametrization in a chain, whose input is not stored."""
    match = _PARAMETRIZED.fullmatch(stem)
    names = [f"{match[1]}original"] * (match[2] == "0") if match else [f"{stem}_orig", f"{stem}_bar"]
    return next((name for name in names if name in model.tensors), None)


def recompute(name: str, model: Neighbours, mean: Callable[[str], Tensor]) -> dict[str, Tensor]:
    """Both vectors for the averaged weight. Where there are none, the newest input's stay."""
    stem = name[:-2]
    weight_name = _weight_name(stem, model)
    if name.endswith("_v") or weight_name is None:
        return {}
    weight, left, right = model.tensors[weight_name], model.tensors[name], model.tensors[f"{stem}_v"]
    axes = [axis for axis, length in enumerate(weight.shape) if left.shape == (length,)]
    if not axes or not is_real(weight) or not 0 < size_of(weight) == size_of(left) * size_of(right):
        return {}
    averaged = numbers(mean(weight_name)).reshape(weight.shape)
    if not np.isfinite(averaged).all() or are_equal(weight, holding(averaged, weight)):
        return {}
    u, v = numbers(left), numbers(right)

    def matrix_of(values: Numbers, axis: int) -> Numbers:
        return np.ascontiguousarray(np.moveaxis(values, axis, 0).reshape(len(u), -1))

    # The axis of u is not stored, and is 1 in a transposed convolution. The vectors fit only one axis.
    newest = numbers(weight).reshape(weight.shape)
    axis = max(axes, key=lambda axis: float((_times(matrix_of(newest, axis), v) * u).sum()))
    vectors = _power_iteration(matrix_of(averaged, axis), u)
    return {name: holding(vectors[0], left), f"{stem}_v": holding(vectors[1], right)} if vectors else {}


def _times(matrix: Numbers, vector: Numbers) -> Numbers:
    # A matrix product would go through BLAS, whose rounding depends on the processor.
    product: Numbers = (matrix * vector).sum(axis=1)
    return product


def _power_iteration(matrix: Numbers, u: Numbers) -> tuple[Numbers, Numbers] | None:
    norm = 0.0
    for _ in range(_MAX_ITERATIONS):
        v = _times(matrix.T, u)
        length = math.sqrt((v * v).sum())
        if not length > 0:
            return None
        v = v / length
        u = _times(matrix, v)
        before, norm = norm, math.sqrt((u * u).sum())
        u = u / norm
        if norm - before <= _TOLERANCE * norm:
            break
    return u, v
