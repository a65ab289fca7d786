"""What Orbax's own records say of a save: its trees and their leaves. It needs no library."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from ckptd.formats.common import limits
from ckptd.formats.common.files import InputFile, is_file_name, require_size
from ckptd.formats.common.limits import CutShortError
from ckptd.formats.common.names import is_under
from ckptd.formats.common.optimizers import OPTIMIZER_NAME, optimizer_state
from ckptd.model.text import printable

# The record of one save, and the description of one tree of arrays in it.
ORBAX_RECORD, ORBAX_TREE = "_CHECKPOINT_METADATA", "_METADATA"

T = TypeVar("T")

_MANIFEST = "manifest.ocdbt"
_COMMITTED = "commit_success.txt"
_TREE_HANDLER = re.compile(r"PyTree|Standard")
# A store's manifests and the nodes of its index start with these bytes, two more, and their own length.
_STORE_MAGIC = b"\x0c\xdb"


class _Record(Struct):
    # By item, or the one handler of a directory that is itself a tree.
    item_handlers: dict[str, str] | str | None = None
    commit_timestamp_nsecs: int | None = None


class _Key(Struct):
    key: str | int


class _Value(Struct):
    value_type: str = ""
    skip_deserialize: bool = False


class _Described(Struct):
    key_metadata: list[_Key] = []
    value_metadata: _Value = msgspec.field(default_factory=_Value)


class Tree(Struct):
    """One `_METADATA`."""

    tree_metadata: dict[str, _Described]
    use_ocdbt: bool = False
    use_zarr3: bool = False
    # Without this, a chunk of zeros is not written, and cannot be told from one that is lost.
    store_array_data_equal_to_fill_value: bool = False


class Leaf(Struct, frozen=True):
    # The item is empty in a directory that is itself a tree.
    item: str
    keys: tuple[str, ...]
    # Its key in `Tree.tree_metadata`.
    label: str
    is_array: bool

    @property
    def stored_name(self) -> str:
        return ".".join(self.keys)

    @property
    def name(self) -> str:
        """A manager calls its only item "default", which is no name of the user's."""
        return self.stored_name if self.item in ("", "default") else f"{self.item}/{self.stored_name}"


class OrbaxSave:
    """Raises `CutShortError` unless the save is committed, and its stores are there."""

    def __init__(self, root: Path) -> None:
        self.root = root
        record = _read(root / ORBAX_RECORD, _Record)
        if record.commit_timestamp_nsecs is None and not (root / _COMMITTED).exists():
            raise CutShortError("Orbax has not committed it")
        self.trees = {item: _whole_tree(root / item) for item in _items(root, record)}
        self.leaves = [
            Leaf(
                item,
                tuple(str(each.key) for each in leaf.key_metadata) or (label,),
                label,
                not leaf.value_metadata.skip_deserialize and leaf.value_metadata.value_type != "string",
            )
            for item, tree in self.trees.items()
            for label, leaf in tree.tree_metadata.items()
        ]
        self._optimizer = optimizer_state({leaf.name: None for leaf in self.leaves})

    def weights(self, weights_key: Sequence[str]) -> list[Leaf]:
        """The arrays under these keys, or else all but the optimizer's."""
        arrays = [leaf for leaf in self.leaves if leaf.is_array]
        chosen = [leaf for leaf in arrays if is_under(leaf.name, weights_key)]
        return chosen or [leaf for leaf in arrays if leaf.name not in self._optimizer]

    def optimizer(self, weights_key: Sequence[str]) -> list[Leaf]:
        weights = set(self.weights(weights_key))
        return [leaf for leaf in self.leaves if leaf.name in self._optimizer and leaf not in weights]


def _read(path: Path, kind: type[T]) -> T:
    require_size(path, 1)
    with InputFile(path, may_change=True) as file:
        limits.enforce(file.size, limits.MAX_HEADER_BYTES, f"the size of its {path.name}")
        data = file.read(0, file.size)
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError:
        raise CutShortError(f"its {path.name} is cut short or damaged") from None


def _items(root: Path, record: _Record) -> list[str]:
    """The names of the directories that hold arrays."""
    if (root / ORBAX_TREE).exists() or isinstance(record.item_handlers, str):
        return [""]
    handlers = record.item_handlers or {}
    for item, handler in handlers.items():
        # An optimizer's item may have been slimmed away.
        is_needed = _TREE_HANDLER.search(handler) and not OPTIMIZER_NAME.fullmatch(item)
        if is_needed and not (is_file_name(item) and (root / item).is_dir()):
            raise CutShortError(f"its item {printable(item)} is missing")
    return [
        item
        for item in sorted(os.listdir(root))
        if _TREE_HANDLER.search(handlers.get(item, "")) or (root / item / ORBAX_TREE).exists()
    ]


def _whole_tree(directory: Path) -> Tree:
    """Where an array's bytes lie is compressed, so a cut through them shows only once the store is opened."""
    tree = _read(directory / ORBAX_TREE, Tree)
    if tree.use_ocdbt:
        data = list(directory.glob("**/d/*"))
        if tree.tree_metadata and not data:
            raise CutShortError("the data of its arrays is missing")
        for path in (
            *(store / _MANIFEST for store in (directory, *directory.glob("ocdbt.process_*"))),
            *data,
        ):
            require_size(path, 12 if path.name == _MANIFEST else 1)
            with InputFile(path, may_change=True) as file:
                head = file.read(0, min(file.size, 12))
            if head.startswith(_STORE_MAGIC):
                require_size(path, max(12, int.from_bytes(head[4:], "little")))
    return tree
