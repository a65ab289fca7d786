"""An Orbax save, open for averaging."""

import re
from collections.abc import Sequence
from contextlib import ExitStack

from ckptd.formats.common.dtypes import FLOATS
from ckptd.formats.common.optimizers import OPTIMIZER_NAME
from ckptd.formats.common.tensors import Tensor
from ckptd.formats.joined import JoinedSource
from ckptd.formats.orbax.layout import Leaf, OrbaxSave
from ckptd.formats.orbax.store import Window, open_array, open_store
from ckptd.model.vocabulary import names_a_record

# Flax and the trainers on top of it keep a model under keys such as these.
_WRAPPER = re.compile(r"params|model|target|variables|items|\w*state")


class OrbaxSource(JoinedSource):
    def __init__(self, save: OrbaxSave, weights_key: Sequence[str], stack: ExitStack) -> None:
        self._save, self._weights_key, self._window = save, weights_key, Window()
        self._stores = {item: open_store(save.root / item, tree) for item, tree in save.trees.items()}
        opened = {leaf: self._open(leaf) for leaf in save.weights(weights_key)}
        # Steps, scores and random keys stand beside the model, under keys that hold no array of floats.
        models = {
            (leaf.item, leaf.keys[0])
            for leaf, tensor in opened.items()
            if tensor.dtype in FLOATS and (tensor.shape or not names_a_record(leaf.stored_name))
        }
        inside = {leaf: tensor for leaf, tensor in opened.items() if (leaf.item, leaf.keys[0]) in models}
        # An optimizer that owns its model keeps its step beside it.
        self._wrappers = _shared_wrappers(
            [leaf for leaf, t in inside.items() if t.shape or t.dtype in FLOATS]
        )
        for leaf, tensor in opened.items():
            tensor.kind = (
                "weight" if leaf in inside and leaf.name.startswith(tuple(self._wrappers)) else "extra"
            )
        super().__init__({leaf.name: tensor for leaf, tensor in opened.items()}, stack)

    def _open(self, leaf: Leaf) -> Tensor:
        return open_array(
            self._stores[leaf.item], self._save.trees[leaf.item], leaf.stored_name, self._window
        )

    def split_name(self, name: str) -> tuple[str, str]:
        model = next((each for each in self._wrappers if name.startswith(each)), "")
        return model[:-1], name.removeprefix(model)

    def rest(self) -> dict[str, Tensor | None]:
        optimizer = set(self._save.optimizer(self._weights_key))
        others = (leaf for leaf in self._save.leaves if leaf.is_array and leaf.name not in self.tensors)
        return {leaf.name: None if leaf in optimizer else self._open(leaf) for leaf in others}

    def optimizer_tensors(self) -> dict[str, Tensor]:
        leaves = self._save.optimizer(self._weights_key)
        return {leaf.name: self._open(leaf) for leaf in leaves if leaf.is_array}


def _shared_wrappers(weights: Sequence[Leaf]) -> list[str]:
    """For each item, the start of its weights' names that only says where the model is. Longest first."""
    starts = []
    for item in {leaf.item for leaf in weights}:
        leaves = [leaf for leaf in weights if leaf.item == item]
        start = leaves[0].name.removesuffix(leaves[0].stored_name)
        for keys in zip(*(leaf.keys[:-1] for leaf in leaves), strict=False):
            if len(set(keys)) > 1 or not (_WRAPPER.fullmatch(keys[0]) or OPTIMIZER_NAME.fullmatch(keys[0])):
                break
            start += f"{keys[0]}."
        starts.append(start)
    return sorted(starts, key=len, reverse=True)
