"""Orbax's directories: one tree of arrays, or several items of which some are trees."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import msgspec
from msgspec import Struct

from ckptd.formats import limits
from ckptd.formats.files import InputFile, is_file_name, require_size
from ckptd.formats.limits import CutShortError
from ckptd.formats.names import digests
from ckptd.formats.protocol import Inspection, Probe
from ckptd.model.errors import UnsupportedError
from ckptd.model.text import printable

NAME = "orbax"
NOT_AVERAGED = "ckptd does not read Orbax's arrays"

# The record of one save, and the description of one tree of arrays in it.
ORBAX_RECORD, ORBAX_TREE = "_CHECKPOINT_METADATA", "_METADATA"

T = TypeVar("T")

_MANIFEST = "manifest.ocdbt"
_COMMITTED = "commit_success.txt"
_TREE_HANDLER = re.compile(r"PyTree|Standard")
_OPTIMIZER = re.compile(r"'opt(?:imizer)?(?:_?state)?'")


class _Record(Struct):
    # By item, or the one handler of a directory that is itself a tree.
    item_handlers: dict[str, str] | str | None = None
    commit_timestamp_nsecs: int | None = None


class _Tree(Struct):
    tree_metadata: dict[str, Any]
    use_ocdbt: bool = False


def claims(probe: Probe) -> bool:
    return ORBAX_RECORD in (probe.entries or ())


def inspect(path: Path, weights_key: Sequence[str]) -> Inspection:
    record = _read(path / ORBAX_RECORD, _Record)
    if record.commit_timestamp_nsecs is None and not (path / _COMMITTED).exists():
        raise CutShortError("Orbax has not committed it")
    trees = _trees(path, record)
    names = [f"'{item}' {name}" for item, tree in trees.items() for name in _names_in(tree)]
    weights = [name for name in names if not _OPTIMIZER.search(name)]
    return Inspection(
        format=NAME,
        has_weights=bool(weights),
        has_tensors=bool(names),
        has_optimizer=len(weights) < len(names),
        digests=(digests(dict.fromkeys(weights, ()))[0], 0),
        not_averaged=NOT_AVERAGED,
    )


def open_source(path: Path, weights_key: Sequence[str], stack: ExitStack) -> NoReturn:
    raise UnsupportedError(NOT_AVERAGED)


def _read(path: Path, kind: type[T]) -> T:
    require_size(path, 1)
    with InputFile(path, may_change=True) as file:
        limits.enforce(file.size, limits.MAX_HEADER_BYTES, f"the size of its {path.name}")
        data = file.read(0, file.size)
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError:
        raise CutShortError(f"its {path.name} is cut short or damaged") from None


def _trees(path: Path, record: _Record) -> dict[str, Path]:
    """The directories that hold arrays, by their item's name."""
    if (path / ORBAX_TREE).exists() or isinstance(record.item_handlers, str):
        return {"": path}
    handlers = record.item_handlers or {}
    for item, handler in handlers.items():
        if _TREE_HANDLER.search(handler) and not (is_file_name(item) and (path / item).is_dir()):
            raise CutShortError(f"its item {printable(item)} is missing")
    return {
        item: path / item
        for item in os.listdir(path)
        if _TREE_HANDLER.search(handlers.get(item, "")) or (path / item / ORBAX_TREE).exists()
    }


def _names_in(directory: Path) -> list[str]:
    """The leaves of one tree, once its stores are seen to be there."""
    tree = _read(directory / ORBAX_TREE, _Tree)
    if tree.use_ocdbt:
        for store in (directory, *directory.glob("ocdbt.process_*")):
            require_size(store / _MANIFEST, 12)
            with InputFile(store / _MANIFEST, may_change=True) as file:
                # A manifest gives its own length after four bytes of magic.
                require_size(file.path, int.from_bytes(file.read(4, 8), "little"))
        data = list(directory.glob("**/d/*"))
        if tree.tree_metadata and not data:
            raise CutShortError("the data of its arrays is missing")
        for path in data:
            require_size(path, 1)
    return list(tree.tree_metadata)
