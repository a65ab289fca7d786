"""Recognises the state that only training needs: optimizers, schedulers, loss scalers and generators."""

import re
from collections.abc import Collection
from typing import Any

from ckptd.formats.common.inert import InertObject, Ordered, mapping_of
from ckptd.formats.common.names import MOMENTS, names_a_model
from ckptd.formats.common.tensors import Shape
from ckptd.formats.pytorch.views import is_tensor

# Fields that a scheduler or a loss scaler has, and that the settings for one, among hyperparameters, lack.
_OWN_FIELDS = {"base_lrs", "_last_lr", "_schedulers", "num_bad_epochs", "base_values", "_growth_tracker"}
_SCHEDULER_KEY = re.compile(r"(?:lr_?)?sched(?:uler)?s?(?:_?(?:states?|dict|\d+))*", re.IGNORECASE)
_RANDOM_KEY = re.compile(r"(?:^|_)(?:rng|rand(?:om)?_?states?)(?:$|_)", re.IGNORECASE)
# The sizes of the state of torch's generators, for the CPU and for a GPU.
_GENERATOR_BYTES = (5056, 16, 816)
_OPTIMIZER_WORD = re.compile(r"(?:^|_)opt(?:im\w*)?(?:$|_|\d)", re.IGNORECASE)


def is_optimizer(value: object) -> bool:
    """An optimizer's state dict, the optimizer itself, or its moments for one parameter."""
    mapping = mapping_of(value)
    if not mapping:
        return False
    if type(mapping.get("param_groups")) is list and "state" in mapping:
        return True
    if not any(is_tensor(mapping[moment]) for moment in MOMENTS if moment in mapping):
        return False
    # A model may have a buffer with a moment's name.
    keys = [key for key in mapping if type(key) is str]
    return not (is_state_dict(value) or any("." in key or names_a_model([key]) for key in keys))


def is_state_dict(value: object) -> bool:
    """What a module's `state_dict` returned."""
    return type(value) is Ordered and "_metadata" in (mapping_of(value.state) or ())


def has_own_field(keys: Collection[Any]) -> bool:
    return any(field in keys for field in _OWN_FIELDS)


def wraps_optimizer(key: str) -> bool:
    """Whether all under this key is optimizer state, given that some of it is."""
    return _OPTIMIZER_WORD.search(key) is not None


def is_other_state(key: str, value: Any, top: bool, has_floats: bool) -> bool:
    """A container of scheduler, scaler or generator state. A name is not enough for one that `has_floats`."""
    mapping = mapping_of(value) or {}
    if has_own_field(mapping):
        return True
    if has_floats:
        return False
    if _RANDOM_KEY.search(key):
        return True
    if type(value) is tuple and value and type(value[0]) is str:
        return value[0] == "MT19937"
    # Below the top level, a key such as `scheduler` names a setting. It does so too if its value is an
    # object without attributes, such as a path or an enum.
    return (
        top
        and _SCHEDULER_KEY.fullmatch(key) is not None
        and (type(value) is not InertObject or bool(mapping))
    )


def is_generator(dtype: str, shape: Shape) -> bool:
    return dtype == "uint8" and len(shape) == 1 and shape[0] in _GENERATOR_BYTES


def is_lone_generator(key: str, dtype: str, shape: Shape) -> bool:
    """A generator's state that stands among other values. Only the CPU's has a size that says enough."""
    is_named = _RANDOM_KEY.search(key) is not None
    return "." not in key and is_generator(dtype, shape) and (is_named or shape[0] == _GENERATOR_BYTES[0])
