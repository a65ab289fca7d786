"""The table of tensors that are not plain weights. A new kind is one function and one entry in `ROLES`.

A role is found from a tensor's neighbours and values. A float with no role is averaged, and an integer with
no role comes from the newest input.
"""

import re
from collections.abc import Callable, Mapping
from enum import Enum, auto

from msgspec import Struct

from ckptd.averaging.arrays import numbers, ranges, size_of
from ckptd.averaging.roles import quantized, spectral
from ckptd.averaging.roles.neighbours import Neighbours, is_real, leaf_of
from ckptd.formats.common.names import names_a_model
from ckptd.formats.common.tensors import Tensor

_COUNTER = re.compile(r"(?:^|_)(?:steps?|count(?:er)?|iter(?:s|ations?)?|epochs?|updates|tracked|averaged)$")
_ADAPTER_BASIS = re.compile(
    r"(?:^|\.)(?:(?:p?vera|randlora|tinylora)_[ABP]|(?:shira|paca|\w+_topk)_indices)\b"
)


class Treatment(Enum):
    # The output has the newest input's tensor.
    NEWEST = auto()
    # It has no mean, so the average is refused unless it is the same in every input.
    SAME = auto()
    # It is worked out anew from the mean of a weight.
    RECOMPUTE = auto()


# Given a function that returns the mean of a named tensor, it returns new tensors by name.
Recompute = Callable[[str, Neighbours, Callable[[str], Tensor]], Mapping[str, Tensor]]


class TensorRole(Struct, frozen=True):
    # It completes "the tensor 'x' is ...".
    description: str
    treatment: Treatment
    matches: Callable[[str, Neighbours], bool]
    recompute: Recompute | None = None


def _is_fixed(name: str, model: Neighbours) -> bool:
    return model.tensors[name].kind == "fixed" or name in model.packed


def _is_observer_state(name: str, model: Neighbours) -> bool:
    """A range, a scale and a zero point fit each other only if they come from one save."""
    beside = model.beside(name)
    if "fake_quant_enabled" in beside or ("min_val" in beside and "max_val" in beside and "eps" in beside):
        return True
    is_pair = "scale" in beside and "zero_point" in beside and size_of(beside["zero_point"]) == 1
    return is_pair and leaf_of(name) in ("scale", "zero_point") and not is_real(beside["zero_point"])


def _is_mask(name: str, model: Neighbours) -> bool:
    tensor = model.tensors[name]
    if name.endswith("_mask") and f"{name[:-5]}_orig" in model.tensors:
        return True
    is_named = "mask" in name.lower()
    if not (is_real(tensor) or tensor.dtype in ("uint8", "int8")):
        return False
    if not is_named and (len(tensor.shape) < 2 or not model.has_twin(name) or names_a_model([name])):
        return False
    has_one = has_zero = False
    for start, count in ranges(tensor):
        values = numbers(tensor, start, count)
        if not ((values == 0) | (values == 1)).all():
            return False
        has_one, has_zero = has_one or bool(values.any()), has_zero or not values.all()
    return has_one and (is_named or has_zero)


def _is_counter(name: str, model: Neighbours) -> bool:
    tensor = model.tensors[name]
    if size_of(tensor) != 1 or not is_real(tensor) or not _COUNTER.search(leaf_of(name)):
        return False
    return float(numbers(tensor)[0]).is_integer()


def _is_orthogonal_base(name: str, model: Neighbours) -> bool:
    return name.endswith(".base") and "parametrizations." in name


def _is_adapter_basis(name: str, model: Neighbours) -> bool:
    return _ADAPTER_BASIS.search(name) is not None


# The first role that matches is the tensor's.
ROLES = (
    TensorRole("quantized, or lays out a sparse tensor", Treatment.SAME, _is_fixed),
    TensorRole("a quantization observer's state", Treatment.NEWEST, _is_observer_state),
    TensorRole("a mask", Treatment.NEWEST, _is_mask),
    TensorRole("a counter", Treatment.NEWEST, _is_counter),
    TensorRole("a vector of spectral norm", Treatment.RECOMPUTE, spectral.is_vector, spectral.recompute),
    TensorRole("quantized with one scale", Treatment.RECOMPUTE, quantized.is_scaled, quantized.recompute),
    TensorRole("quantized in a way that ckptd cannot undo", Treatment.SAME, quantized.is_coded),
    TensorRole("the base of an orthogonal weight", Treatment.SAME, _is_orthogonal_base),
    TensorRole("the fixed basis of an adapter", Treatment.SAME, _is_adapter_basis),
)


def roles_of(model: Neighbours) -> dict[str, TensorRole]:
    """The role of each tensor that has one."""
    found = (
        (name, next((role for role in ROLES if role.matches(name, model)), None)) for name in model.tensors
    )
    return {name: role for name, role in found if role}
