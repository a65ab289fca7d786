"""Writes a tree anew without the optimizer's arrays. The others' chunks are copied as they are stored."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path

from ckptd.formats.orbax.layout import ORBAX_TREE, Leaf, OrbaxSave, Tree
from ckptd.formats.orbax.store import open_store, reading


def write_slim(save: OrbaxSave, out: Path, weights_key: Sequence[str]) -> list[Path]:
    """Returns the entries that the new ones stand for."""
    replaced = []
    optimizer = save.optimizer(weights_key)
    for item in {leaf.item for leaf in optimizer}:
        old, new, tree = save.root / item, out / item, save.trees[item]
        dropped = [leaf for leaf in optimizer if leaf.item == item]
        new.mkdir(exist_ok=True)
        _describe_without(dropped, old / ORBAX_TREE, new / ORBAX_TREE)
        replaced.append(old / ORBAX_TREE)
        if tree.use_ocdbt:
            _copy_without({leaf.stored_name for leaf in dropped}, old, new, tree)
            replaced += [old / "d", old / "manifest.ocdbt", *old.glob("ocdbt.process_*")]
        else:
            replaced += [old / leaf.stored_name for leaf in dropped if leaf.is_array]
    return replaced


def _describe_without(dropped: Collection[Leaf], old: Path, new: Path) -> None:
    described = json.loads(old.read_bytes())
    for leaf in dropped:
        del described["tree_metadata"][leaf.label]
    new.write_text(json.dumps(described))


def _copy_without(dropped: Collection[str], old: Path, new: Path, tree: Tree) -> None:
    (source, _), (target, _) = open_store(old, tree), open_store(new, tree)
    with reading("its store"):
        for key in source.list().result():
            folders = key.decode().split("/")
            if not any("/".join(folders[:end]) in dropped for end in range(1, len(folders))):
                target.write(key, source.read(key).result().value).result()
