"""Decides which tensors an export's `dtype` applies to."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping

from ckptd.averaging.exporting.loader import Loaded
from ckptd.averaging.roles.neighbours import is_real
from ckptd.averaging.roles.quantized import in_quantized_layers
from ckptd.formats.dtypes import ITEM_SIZE
from ckptd.formats.tensors import Tensor


def to_cast(tensors: Mapping[str, Tensor], dtype: str, loaded: Callable[[], Loaded]) -> set[str]:
    """The weights, less those of quantized layers and those that the source or its loader keeps wide."""
    quantized = in_quantized_layers(tensors)
    floats = {
        name: t
        for name, t in tensors.items()
        if is_real(t) and ITEM_SIZE[t.dtype] > 1 and name not in quantized
    }
    counts: Counter[int] = Counter()
    for tensor in floats.values():
        counts[ITEM_SIZE[tensor.dtype]] += math.prod(tensor.shape)
    usual = max(counts, key=counts.__getitem__, default=0)
    # A router's biases, for one, differ by less than a step of the type that the other weights have.
    names = {name for name, t in floats.items() if ITEM_SIZE[t.dtype] <= max(usual, ITEM_SIZE[dtype])}
    if usual > ITEM_SIZE[dtype] == 2:
        found = loaded()
        for pattern in (*found.always_wide, *found.wide_in_float16 * (dtype == "float16")):
            is_wide = re.compile(pattern.replace("*", ".*")).search
            names -= {found.origins.get(name, name) for name in (*tensors, *found.origins) if is_wide(name)}
    return names
