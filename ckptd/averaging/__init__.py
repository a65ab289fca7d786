"""The streaming engine: averages, running averages, health checks and slimming, for every format.

Importing it loads neither torch nor numpy. Only the kernel's twin and rare types need torch, so `check` and
`slim` never load it.
"""

from ckptd.averaging.health import QUICK_BYTES, check
from ckptd.averaging.inputs import AccumulatorError, require_keys
from ckptd.averaging.operations import average, export, fold, require_same_model, slim
from ckptd.averaging.sharing import together

__all__ = [
    "QUICK_BYTES",
    "AccumulatorError",
    "average",
    "check",
    "export",
    "fold",
    "require_keys",
    "require_same_model",
    "slim",
    "together",
]
