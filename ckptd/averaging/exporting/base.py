"""A saved model that an export is compared with, completed from, or merged into."""

import os
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ckptd.averaging.exporting import loader
from ckptd.averaging.exporting.account import OUTSIDE, Account
from ckptd.averaging.inputs import open_source
from ckptd.averaging.roles.quantized import in_quantized_layers
from ckptd.formats.common.tensors import Tensor
from ckptd.formats.sharded.layout import CONFIG, WEIGHTS, read_config


class Base:
    def __init__(self, directory: Path, stack: ExitStack) -> None:
        self.directory, self.config = directory, read_config(directory / CONFIG)
        account = Account(directory, open_source(directory, (), stack), (), one_file=True)
        self.tensors = {own: account.tensors[name] for name, own in account.names.items()}
        self.has_more = OUTSIDE in account.dropped.values()

    def in_terms_of(
        self, names: Collection[str], config: Mapping[str, Any], with_ties: bool = False
    ) -> tuple[dict[str, str], dict[str, Tensor]]:
        """What it stores under another name than the model has in memory; and its tensors.

        Transformers is asked only if some of `names` is not stored, or for the names that are tied.
        """
        if not with_ties and self.tensors.keys() >= set(names):
            return {}, dict(self.tensors)
        loaded = loader.load(config, self.tensors)
        origins = loaded.origins
        first: dict[str, str] = {}
        for name in sorted(origins, key=lambda name: name != origins[name]):
            first.setdefault(origins[name], name)
        tied = {name: self.tensors[stored] for name, stored in origins.items() if first[stored] != name}
        # Under a new head the old one is of no use. Transformers reports its tensors under their new names.
        unused = {name.rpartition(".")[0] for name in loaded.unexpected}
        used = {
            name: t
            for name, t in self.tensors.items()
            if name in first or name.rpartition(".")[0] not in unused
        }
        stored_as = {name: stored for stored, name in first.items()}
        # The model may have been trained without the head that it was saved with.
        headless = {
            name: whole for name in names if name not in origins and (whole := loaded.body + name) in origins
        }
        return stored_as | {
            name: stored_as.get(whole, whole) for name, whole in headless.items()
        }, used | tied

    def differences(self, tensors: Mapping[str, Tensor]) -> list[str]:
        shapes = {
            name: (each.shape, self.tensors[name].shape)
            for name, each in tensors.items()
            if name in self.tensors
        }
        return loader.Loaded(
            missing=sorted(self.tensors.keys() - tensors.keys()),
            unexpected=sorted(tensors.keys() - self.tensors.keys()),
            misshapen=[loader.misshapen(name, *pair) for name, pair in shapes.items() if pair[0] != pair[1]],
        ).problems

    def misfits(self, adapter: Mapping[str, Tensor]) -> list[str]:
        """The factors for which it has no layer of their size. A quantized layer does not show its size."""
        layers = [name.removesuffix(".lora_A.weight") for name in adapter if name.endswith(".lora_A.weight")]
        stored, tensors = self.in_terms_of([f"{layer}.weight" for layer in layers], self.config)
        problems = []
        for layer in () if in_quantized_layers(tensors) else layers:
            down, up = (adapter.get(f"{layer}.lora_{side}.weight") for side in "AB")
            weight = tensors.get(stored.get(f"{layer}.weight", f"{layer}.weight"))
            if not (down and up and weight and sorted(weight.shape) == sorted(up.shape[:1] + down.shape[1:])):
                problems.append(f"the adapter of {layer} fits no layer")
        return problems


def has_model(directory: Path) -> bool:
    """Whether it holds a whole model's weights, and not just an index or an adapter."""
    found = filter(None, map(WEIGHTS.fullmatch, os.listdir(directory) if directory.is_dir() else ()))
    return any(not each["index"] and each["stem"] != "adapter_model" for each in found)


def named_by(adapter: Mapping[str, Any]) -> Path | None:
    """An adapter's base, if it is on this machine: at its path, or in Hugging Face's cache."""
    name = str(adapter.get("base_model_name_or_path") or "")
    if name and os.path.isdir(name):
        return Path(name).resolve()
    if not name or not find_spec("huggingface_hub"):
        return None
    try:
        cached = import_module("huggingface_hub").try_to_load_from_cache(
            name, CONFIG, revision=adapter.get("revision")
        )
    except ValueError:  # it is a path of another machine
        return None
    return Path(cached).parent if isinstance(cached, str) else None
