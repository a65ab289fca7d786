"""Checkpoint formats, each behind the protocol in `protocol`. The format comes from the contents."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from ckptd.formats.common.files import InputFile
from ckptd.formats.detection import detect, inspect_among
from ckptd.formats.protocol import Format, Inspection, TensorSource
from ckptd.model.errors import UnsupportedError

__all__ = ["Inspection", "format_of", "inspect", "open_source", "read_tree"]


def _formats() -> Sequence[Format]:
    """They are imported late, since a command that finds all it needs in the cache never uses them."""
    from ckptd.formats.registry import FORMATS

    return FORMATS


def format_of(path: Path) -> Format | None:
    return detect(path, _formats())


def inspect(path: Path, weights_key: Sequence[str] = ()) -> Inspection | None:
    """What the structure of a checkpoint tells, or None for no known format. Raises only `OSError`."""
    return inspect_among(path, _formats(), weights_key)


def open_source(
    path: Path, weights_key: Sequence[str], stack: ExitStack, like: TensorSource | None = None
) -> TensorSource:
    """Open a checkpoint's tensors. Its files stay open until `stack` closes.

    `like` is another save, opened with the same key. What the two have in common need not be read again.
    """
    from ckptd.formats import pytorch

    known = format_of(path)
    if known is None:
        raise UnsupportedError("it is not a checkpoint in any format that ckptd knows")
    if known.NAME == pytorch.NAME and isinstance(like, pytorch.source.TorchSource):
        return pytorch.open_source(path, weights_key, stack, like)
    return known.open_source(path, weights_key, stack)


def read_tree(path: Path) -> object:
    """The object in a torch file, as plain values and the records of `inert`. May raise `DamagedError`."""
    from ckptd.formats.pytorch import open_container

    with InputFile(path) as file:
        return open_container(file).tree
