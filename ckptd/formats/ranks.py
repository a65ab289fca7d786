"""The files that each rank of a distributed job writes for itself.

As a format, this is Megatron's older layouts, which are recognised only to be declined.
"""

import os
import re
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from ckptd.formats.protocol import Inspection, Probe
from ckptd.model.errors import UnsupportedError

NAME = "ranks"

NOT_AVERAGED = (
    "Megatron's legacy and zarr layouts are not averaged; convert each checkpoint with --ckpt-convert-format "
    "torch_dist, and average those"
)

# The name of a rank's file or directory, by the library that writes it.
_RANK_FILES = {
    "deepspeed": re.compile(r".*(?:mp_rank_\d+|layer_\d+(?:-model_\d+)?)[_-]\w+_states\.pt"),
    # These hold no weights, so unlike the model's file of the other stages they cannot be read alone.
    "zero-3": re.compile(r"zero_pp_rank_\d+_mp_rank_\d+_model_states\.pt"),
    "megatron": re.compile(r"mp_rank_\d+(?:_\d+)*"),
    "dcp": re.compile(r".*\.distcp"),
    "dcp-safetensors": re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors"),
    "verl": re.compile(r"model_world_size_[1-9]\d{0,5}_rank_\d+\.pt"),
    "accelerate": re.compile(r"random_states_\d+\.pkl"),
}
# Where Transformers and Accelerate keep DeepSpeed's or FSDP's own copy of the weights and the optimizer.
RANKS_COPY = re.compile(r"global_step\d+|pytorch_model_fsdp.*|optimizer_\d+")
# Megatron adds these to a distributed checkpoint.
MEGATRON_FILES = frozenset({"common.pt", "metadata.json"})


def has_rank_file(names: Collection[str], *libraries: str) -> bool:
    """Whether one of the names is that of a rank's file, of these libraries or else of any."""
    return bool(names) and any(
        any(map(_RANK_FILES[library].fullmatch, names)) for library in libraries or _RANK_FILES
    )


def distributed_files(directory: Path) -> tuple[str, ...]:
    """The files of a torch distributed checkpoint, with those that Lightning and Megatron add to it."""
    own = (".metadata", "meta.pt", "common.pt")
    return tuple(name for name in os.listdir(directory) if name in own or has_rank_file([name], "dcp"))


def claims(probe: Probe) -> bool:
    entries = probe.entries or frozenset()
    is_zarr = entries >= MEGATRON_FILES and ".metadata" not in entries and not has_rank_file(entries, "dcp")
    return is_zarr or has_rank_file(entries, "megatron")


def inspect(path: Path, weights_key: Sequence[str]) -> Inspection:
    """It vouches for no weights: only the trainer's pointer, outside the directory, shows a save whole."""
    files = distributed_files(path)
    return Inspection(format=NAME, has_tensors=True, not_averaged=NOT_AVERAGED, weight_files=files)


def open_source(path: Path, weights_key: Sequence[str], stack: ExitStack) -> NoReturn:
    raise UnsupportedError(NOT_AVERAGED)
