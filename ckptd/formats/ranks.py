"""DeepSpeed's and Megatron's directories of rank files, which are recognised only in order to be declined."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from ckptd.formats.protocol import Inspection, Probe
from ckptd.model.errors import UnsupportedError

NAME = "ranks"

NOT_AVERAGED = (
    "DeepSpeed's and Megatron's rank files are not averaged; merge each checkpoint into one model first, "
    "with DeepSpeed's zero_to_fp32.py or Megatron's converter, and average those"
)

_RANK_FILE = re.compile(r"mp_rank_\d+(?:_\d+)*|.*(?:mp_rank_\d+|layer_\d+-model_\d+)[_-]\w+_states\.pt")
# Megatron's own kind of torch distributed checkpoint, which only Megatron loads.
_MEGATRON_DISTRIBUTED = frozenset({"common.pt", "metadata.json"})


def claims(probe: Probe) -> bool:
    if probe.entries is None:
        return False
    return probe.entries >= _MEGATRON_DISTRIBUTED or any(map(_RANK_FILE.fullmatch, probe.entries))


def inspect(path: Path, weights_key: Sequence[str]) -> Inspection:
    """It vouches for no weights: only the trainer's pointer, outside the directory, shows a save whole."""
    return Inspection(format=NAME, has_tensors=True, not_averaged=NOT_AVERAGED)


def open_source(path: Path, weights_key: Sequence[str], stack: ExitStack) -> NoReturn:
    raise UnsupportedError(NOT_AVERAGED)
