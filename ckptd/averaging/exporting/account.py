"""Says of each tensor of a source whether an export holds it, and under which name."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ckptd.averaging.inputs import tensors_of
from ckptd.formats.common.names import is_under, names_a_model
from ckptd.formats.protocol import NestedSource, TensorSource
from ckptd.formats.sharded import ModelDirectory
from ckptd.model.errors import CkptdError
from ckptd.model.text import listed, printable

OUTSIDE = "outside the model"
# torch.compile, FSDP and activation checkpointing wrap any module. DDP's `module` wraps only the whole.
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Account:
    """Each of the source's names is in one of `names`, `further` and `dropped`."""

    def __init__(self, path: Path, source: TensorSource, weights_key: Sequence[str], one_file: bool) -> None:
        self.tensors, training_state = tensors_of(source)
        is_chosen = any(is_under(name, weights_key) for name in source.tensors)
        models: dict[str, dict[str, str]] = defaultdict(dict)
        for name in self.tensors:
            model, own = source.split_name(name) if isinstance(source, NestedSource) else ("", name)
            key = next((key for key in weights_key if is_under(name, [key])), None)
            # A key may reach into the names, as "state_dict/model" does for a Lightning module's attribute.
            if key and len(model) < len(key) < len(name) and len(weights_key) == 1:
                model, own = key, name[len(key) + 1 :]
            if key or not is_chosen:
                models[model][name] = own
        weights = {name for name, tensor in source.tensors.items() if tensor.kind != "extra"}
        holders = [model for model, names in models.items() if not weights.isdisjoint(names)]
        # A directory's own model comes with the others in it, such as the last layer of a sentence encoder.
        is_directory = isinstance(source, ModelDirectory) and "" in holders
        chosen = [model for model in holders if names_a_model(list(models[model].values()))] or holders
        if len(chosen) != 1 and not is_directory:
            raise CkptdError(
                f"{printable(path)} holds several models ({printable(listed(chosen, 5))}): "
                "choose the one to export with --weights-key, or with weights_key in the config"
            )
        # Where the model is in the source.
        self.model = "" if is_directory else chosen[0]
        # The model's own name for each of its tensors.
        self.names = _unwrapped(models[self.model])
        self.further = [
            name for name in source.tensors if is_directory and not one_file and name not in self.names
        ]
        self.dropped = dict.fromkeys(training_state, "training state")
        self.dropped |= dict.fromkeys(self.tensors.keys() - self.names.keys() - set(self.further), OUTSIDE)


def _unwrapped(names: Mapping[str, str]) -> dict[str, str]:
    """Remove a wrapper's prefix wherever every name of what it wraps has it."""
    paths = {name: own.split(".") for name, own in names.items()}
    bare: dict[tuple[str, ...], str] = {}
    for name, keys in paths.items():
        if (first := bare.setdefault(tuple(key for key in keys if key not in _WRAPPERS), name)) != name:
            raise CkptdError(f"{first!r} and {name!r} are one name without their wrappers' prefixes")
    pending: list[tuple[int, Collection[list[str]]]] = [(0, paths.values())]
    while pending:
        depth, group = pending.pop()
        children = defaultdict(list)
        for keys in group:
            children[keys[depth] if depth + 1 < len(keys) else None].append(keys)
        only = next(iter(children)) if len(children) == 1 else None
        if only in _WRAPPERS or (only == "module" and not depth):
            for keys in group:
                del keys[depth]
            pending.append((depth, group))
        else:
            pending += [(depth + 1, inner) for key, inner in children.items() if key is not None]
    return {name: ".".join(keys) for name, keys in paths.items()}
