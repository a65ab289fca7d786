"""Recognises the state that only training needs: optimizers, schedulers, loss scalers and generators."""

import re
from typing import Any

from ckptd.formats.inert import InertObject, mapping_of
from ckptd.formats.names import MOMENTS
from ckptd.formats.pytorch.views import TensorView, is_tensor

# Fields that a scheduler or a loss scaler has, and that the settings for one, among hyperparameters, lack.
_OWN_FIELDS = {"base_lrs", "_last_lr", "_schedulers", "num_bad_epochs", "base_values", "_growth_tracker"}
_SCHEDULER_KEY = re.compile(r"(?:lr_?)?sched(?:uler)?s?(?:_?(?:states?|dict|\d+))*", re.IGNORECASE)
_RANDOM_KEY = re.compile(r"(?:^|_)(?:rng|rand(?:om)?_?states?)(?:$|_)", re.IGNORECASE)
_CPU_GENERATOR_BYTES = 5056
_OPTIMIZER_WORD = re.compile(r"(?:^|_)opt(?:im\w*)?(?:$|_|\d)", re.IGNORECASE)


def is_optimizer(value: object) -> bool:
    """An optimizer's state dict, the optimizer itself, or its moments for one parameter."""
    mapping = mapping_of(value)
    if not mapping:
        return False
    if type(mapping.get("param_groups")) is list and "state" in mapping:
        return True
    return any(is_tensor(mapping[moment]) for moment in MOMENTS if moment in mapping)


def wraps_optimizer(key: str) -> bool:
    """Whether all under this key is optimizer state, given that some of it is."""
    return _OPTIMIZER_WORD.search(key) is not None


def is_other_state(key: str, value: Any, top: bool) -> bool:
    """A container of scheduler, scaler or generator state."""
    mapping = mapping_of(value) or {}
    if any(field in mapping for field in _OWN_FIELDS) or _RANDOM_KEY.search(key):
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


def is_generator(key: str, view: TensorView) -> bool:
    if view.dtype != "uint8" or "." in key:
        return False
    return view.shape == (_CPU_GENERATOR_BYTES,) or _RANDOM_KEY.search(key) is not None
