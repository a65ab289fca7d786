"""Every known format. A path is read by the first one that claims it."""

from ckptd.formats import dcp, keras, npz, pytorch, ranks, safetensors, sharded, tensorflow
from ckptd.formats.protocol import Format

# `ranks` stands before `dcp`, of which Megatron has a kind, and after `sharded`, which may hold rank files.
FORMATS: tuple[Format, ...] = (safetensors, pytorch, npz, keras, tensorflow, sharded, ranks, dcp)
