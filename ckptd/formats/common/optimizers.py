"""Finds an optimizer's state among tensors that have only names, with no containers to show what they are.

A name such as `optimizer` only proposes, since a model may have a submodule of that name, and Flax's
optimizers own their model. The proof is that the tensors repeat the names of weights that lie elsewhere, as
`opt_state.0.mu.dense.kernel` repeats `params.dense.kernel`.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise

from ckptd.formats.common.names import MOMENTS, OPTIMIZER_KEY, names_a_model
from ckptd.formats.common.tensors import Shape

OPTIMIZER_NAME = re.compile(rf"opt(?:_?state)?|param_states|{OPTIMIZER_KEY.pattern}", re.IGNORECASE)
# A key like this stands before or after the name of the weight that a moment belongs to.
_SLOT = re.compile(rf"\w*states?|[mv]|[mn]u|moment\w*|velocity|trace|{'|'.join(MOMENTS)}")
_PROPOSED = re.compile(rf"opt|param_states|{'|'.join(MOMENTS)}", re.IGNORECASE)

_Keys = tuple[str, ...]


def optimizer_state(shapes: Mapping[str, Shape | None]) -> set[str]:
    """The names of the optimizer's tensors. A shape is None where the format does not record it."""
    if not any(map(_PROPOSED.search, shapes)):
        return set()
    paths = {name: tuple(re.split("[./]", name)) for name in shapes}
    groups: dict[_Keys, list[str]] = defaultdict(list)
    for name, keys in paths.items():
        # The innermost key counts: in `optimizer.opt_state`, the outer one may hold the model too.
        ends = (end for end in range(len(keys) - 1, 0, -1) if OPTIMIZER_NAME.fullmatch(keys[end - 1]))
        groups[keys[: next(ends, 0)]].append(name)
    owners = {root[:end] for root in groups for end in range(len(root))} | {()}
    weights = [name for root in owners for name in groups.pop(root, ())]
    endings = {paths[name][-2:] for name in weights}
    # In a tree of JAX's, a parameter may lie right inside `params`.
    endings |= {keys[-1:] for name in weights if set((keys := paths[name])[:-1]) == {"params"}}
    sizes = {shapes[name] for name in weights if paths[name][-1] not in MOMENTS} - {None}

    def is_moment(name: str, is_proposed: bool = False) -> bool:
        """As in `fc.weight.exp_avg`; or `state.0.exp_avg` and `optimizer.0.v`, with a weight's shape."""
        *owner, leaf = paths[name]
        is_numbered = bool(owner) and owner[-1].isdigit() and shapes[name] in sizes
        if is_numbered and (_SLOT.fullmatch(leaf) if is_proposed else leaf in MOMENTS and "state" in owner):
            return True
        return leaf in MOMENTS and (".".join(owner) in shapes or "/".join(owner) in shapes)

    def repeats_a_weight(name: str, root: _Keys) -> bool:
        keys = paths[name][len(root) :]
        has_slot = any(map(_SLOT.fullmatch, (root[-1], *keys)))
        if any(pair in endings for pair in pairwise(keys)):
            return has_slot and len(keys) > 2
        # One key such as `weight` says little, so nothing but the moment may stand beside it.
        own = tuple(key for key in keys if not (key.isdigit() or _SLOT.fullmatch(key) or key == "params"))
        return has_slot and own in endings and own != keys

    found = set(filter(is_moment, weights))
    for root, names in groups.items():
        others = [name for name in names if not (is_moment(name, True) or repeats_a_weight(name, root))]
        # Beside its moments an optimizer has only counters and settings.
        has_more = any(math.prod(shapes[name] or ()) > 1 for name in others)
        if len(others) < len(names) and not has_more and not names_a_model([f".{name}" for name in others]):
            found.update(names)
    # A file of nothing but moments has no weights to repeat.
    rest = [keys for name, keys in paths.items() if shapes[name] != ()]
    if rest and all(keys[-1] in MOMENTS or _is_slot_of_optimizer(keys) for keys in rest) and not found:
        return set(shapes)
    return found


def _is_slot_of_optimizer(keys: _Keys) -> bool:
    return bool(OPTIMIZER_NAME.fullmatch(keys[0]) and any(map(_SLOT.fullmatch, keys)))
