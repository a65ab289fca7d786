"""Every known format. A path is read by the first one that claims it."""

from ckptd.formats import (
    dcp,
    dcp_safetensors,
    deepspeed,
    dtensors,
    keras,
    npz,
    orbax,
    pickled,
    pytorch,
    ranks,
    safetensors,
    sharded,
    stable_baselines,
    tensorflow,
)
from ckptd.formats.protocol import Format

FORMATS: tuple[Format, ...] = (
    safetensors,
    pytorch,
    npz,
    keras,
    tensorflow,
    pickled,
    stable_baselines,
    orbax,
    # A consolidated model goes before the rank files that may lie beside it.
    sharded,
    deepspeed,
    dtensors,
    dcp_safetensors,
    ranks,
    dcp,
)
