"""TensorFlow 1 and 2 checkpoints: `PREFIX.index` and `PREFIX.data-*`, named by the prefix or the index."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from ckptd.formats.common import extras
from ckptd.formats.common.names import digests
from ckptd.formats.protocol import Inspection, Probe, TensorSource
from ckptd.formats.tensorflow.bundle import OUTPUT_PREFIX, STATE_FILE, Bundle
from ckptd.formats.tensorflow.source import BundleSource

NAME = "tensorflow"


def claims(probe: Probe) -> bool:
    if probe.entries is not None:
        return f"{OUTPUT_PREFIX}.index" in probe.entries and all(
            entry == STATE_FILE or entry.startswith((f"{OUTPUT_PREFIX}.", ".")) for entry in probe.entries
        )
    # The first entry has an empty key, and its value opens with the number of data files.
    return probe.path.suffix == ".index" and probe.head[:2] == b"\0\0" and probe.head[3:4] in (b"\x08", b"")


def inspect(path: Path, weights_key: Sequence[str]) -> Inspection:
    bundle = Bundle(prefix_of(path))
    weights = bundle.weights(weights_key)
    return Inspection(
        format=NAME,
        has_weights=any(entry.shape for entry in weights.values()),
        has_tensors=bool(bundle.variables),
        has_optimizer=bool(bundle.optimizer),
        weights_bytes=bundle.size,
        digests=digests({name: entry.shape for name, entry in weights.items()}),
        fields=bundle.scalars(),
        not_averaged=extras.missing("tensorflow"),
        lacks_extra=bool(extras.missing("tensorflow")),
    )


def open_source(path: Path, weights_key: Sequence[str], stack: ExitStack) -> TensorSource:
    return BundleSource(Bundle(prefix_of(path)), weights_key, stack)


def prefix_of(path: Path) -> Path:
    if path.is_dir():
        return path / OUTPUT_PREFIX
    return path.with_suffix("") if path.suffix == ".index" and path.is_file() else path
