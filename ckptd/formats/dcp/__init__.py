"""torch's distributed checkpoints: a `.metadata` pickle, and a `.distcp` file of chunks from each rank.

Megatron's `torch_dist`, `torch_dcp` and `fsdp_dtensor` saves are of this format too.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

from ckptd.formats.common import limits
from ckptd.formats.common.files import InputFile
from ckptd.formats.common.names import digests, names_a_model, suggest_roles
from ckptd.formats.dcp.chunks import ChunkFile
from ckptd.formats.dcp.metadata import METADATA, Metadata, is_own_file
from ckptd.formats.dcp.source import DistributedSource
from ckptd.formats.protocol import Inspection, Probe, SlimFile
from ckptd.formats.pytorch import open_container
from ckptd.formats.ranks import MEGATRON_FILES, distributed_files, has_rank_file
from ckptd.model.errors import UnsupportedError

NAME = "dcp"

_TRANSFORMED = "its chunks are compressed or encrypted by an extension; save it without one to average it"
# A torch file that holds one number is smaller than this.
_MAX_NUMBER_BYTES = 4096


def claims(probe: Probe) -> bool:
    entries = probe.entries or frozenset()
    return entries - MEGATRON_FILES == {METADATA} or has_rank_file(entries, "dcp")


def inspect(path: Path, weights_key: Sequence[str]) -> Inspection:
    metadata = Metadata(path)
    weights = metadata.weights(weights_key)
    return Inspection(
        format=NAME,
        has_weights=bool(weights)
        and (bool(metadata.optimizer or metadata.chosen(weights_key)) or names_a_model(weights)),
        has_tensors=any(item.dtype for item in metadata.items.values()),
        has_optimizer=bool(metadata.optimizer),
        weights_bytes=sum(item.nbytes for item in weights.values()),
        digests=digests({name: item.shape for name, item in weights.items()}),
        fields={} if metadata.transformed else _numbers(path, metadata),
        not_averaged=_TRANSFORMED if metadata.transformed else "",
        has_roles=suggest_roles(weights),
        output="native" if (path / METADATA).exists() and not (path / "common.pt").exists() else "either",
        weight_files=distributed_files(path),
        optimizer_files=tuple(file.name for file in path.glob("optim*.pt")),
        optimizer_inside=bool(weights and metadata.optimizer - weights.keys()),
    )


def slim(path: Path, out: Path, weights_key: Sequence[str], slim_file: SlimFile) -> list[Path]:
    with ExitStack() as stack:
        open_source(path, weights_key, stack).write_slim(out)
    return [file for file in path.iterdir() if is_own_file(file.name)]


def open_source(path: Path, weights_key: Sequence[str], stack: ExitStack) -> DistributedSource:
    metadata = Metadata(path)
    if metadata.transformed:
        raise UnsupportedError(_TRANSFORMED)
    return DistributedSource(path, metadata, weights_key, stack)


def _numbers(path: Path, metadata: Metadata) -> dict[str, float]:
    """Counters and scores that were saved as plain numbers."""
    small = (
        (name, item.chunks[0])
        for name, item in metadata.items.items()
        if not item.dtype and name not in metadata.trainer_state and item.chunks[0].length < _MAX_NUMBER_BYTES
    )
    numbers = {}
    for name, chunk in islice(small, limits.MAX_FIELDS):
        with InputFile(path / chunk.file) as file:
            value = open_container(ChunkFile(file, chunk)).tree
        if type(value) is float or (type(value) is int and abs(value) < 1 << 63):
            numbers[name] = float(value)
    return numbers
