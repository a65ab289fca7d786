"""Orbax's directories: one tree of arrays, or several items of which some are trees.

Only reading the arrays needs tensorstore. Nothing needs JAX.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from ckptd.formats.common import extras
from ckptd.formats.common.names import digests
from ckptd.formats.orbax.layout import ORBAX_RECORD, ORBAX_TREE, OrbaxSave
from ckptd.formats.protocol import Inspection, Probe, SlimFile, TensorSource

__all__ = ["NAME", "ORBAX_RECORD", "ORBAX_TREE", "claims", "inspect", "open_source", "slim"]

NAME = "orbax"


def claims(probe: Probe) -> bool:
    return ORBAX_RECORD in (probe.entries or ())


def inspect(path: Path, weights_key: Sequence[str]) -> Inspection:
    save, missing = OrbaxSave(path), extras.missing("orbax")
    weights, optimizer = save.weights(weights_key), save.optimizer(weights_key)
    with_state = {leaf.item for leaf in optimizer if leaf.is_array}
    with_more = {leaf.item for leaf in set(save.leaves) - set(optimizer)}
    # Shapes are recorded only inside the stores, so the size is a guess. A moment is as large as its weight.
    stored = sum(file.stat().st_size for item in save.trees for file in (path / item).rglob("*"))
    share = len(weights) / max(1, sum(leaf.is_array for leaf in save.leaves))
    return Inspection(
        format=NAME,
        has_weights=bool(weights),
        has_tensors=bool(save.leaves),
        has_optimizer=bool(with_state),
        weights_bytes=int(stored * share),
        digests=digests({leaf.name: () for leaf in weights}),
        not_averaged=missing,
        lacks_extra=bool(missing),
        output="export",
        optimizer_files=tuple(sorted(with_state - with_more - {""})) if weights else (),
        optimizer_inside=not missing and bool(with_state & with_more),
    )


def open_source(path: Path, weights_key: Sequence[str], stack: ExitStack) -> TensorSource:
    extras.require("orbax")
    from ckptd.formats.orbax.source import OrbaxSource

    return OrbaxSource(OrbaxSave(path), weights_key, stack)


def slim(path: Path, out: Path, weights_key: Sequence[str], slim_file: SlimFile) -> list[Path]:
    extras.require("orbax")
    from ckptd.formats.orbax.slimming import write_slim

    return write_slim(OrbaxSave(path), out, weights_key)
