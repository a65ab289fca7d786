"""Every known format. The first that claims a path has it."""

from ckptd.formats import safetensors
from ckptd.formats.protocol import Format

FORMATS: tuple[Format, ...] = (safetensors,)
