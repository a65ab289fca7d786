"""LoRA adapters of different runs, whose factors have nothing in common even where their products have.

(A, B) and (-A, -B) are one adapter, and the mean of their factors is zero. So they are set side by side
instead: the joined adapter has the sum of the ranks, and its product is the mean of the scaled products.
"""

import json
import math
import re
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import regex

from ckptd.averaging.arrays import Numbers, numbers
from ckptd.averaging.inputs import Input, naming
from ckptd.averaging.planning import Inputs, diverged
from ckptd.averaging.values import worst_value
from ckptd.formats import safetensors
from ckptd.formats.common.tensors import LoadedTensor, Tensor
from ckptd.formats.protocol import Values
from ckptd.formats.samples import Relation, compare, sample_of
from ckptd.formats.sharded.layout import ADAPTER_CONFIG, ModelFiles, read_config
from ckptd.model.errors import CkptdError, DamagedError
from ckptd.model.run import Contents
from ckptd.model.text import printable

FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:embedding_)?(?P<side>[AB])(?P<kind>\.weight|\.bias)?")
# These name low-rank factors in PEFT, loralib, diffusers and kohya's scripts.
_ANY_FACTOR = re.compile(r"lora[_.](?:embedding_)?(?:[ABab]|up|down)\b|hada_w\d|lokr_w\d")
# What these adapters add is linear in their weights, so the plain mean is right.
_LINEAR_KINDS = ("IA3", "LN_TUNING", "TRAINABLE_TOKENS", "PROMPT_TUNING", "BEFT")
# The other ways to initialise an adapter change the base model too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# A setting like this turns on a variant that does not simply add B·A.
_VARIANT = re.compile(r"use_(?!rslora)\w+|(?!eva|runtime|megatron)\w+_config|target_parameters")
_MUST_AGREE = ("fan_in_fan_out", "layer_replication", "alora_invocation_tokens", "trainable_token_indices")


def must_be_joined(inputs: Sequence[Input]) -> bool:
    """Whether these inputs of different runs are adapters to join. Raises if they have no sound average."""
    if (inputs[-1].path / ADAPTER_CONFIG).is_file():
        return _config(inputs[-1]).get("peft_type") not in _LINEAR_KINDS
    factors = [{name: t for name, t in each.tensors.items() if _ANY_FACTOR.search(name)} for each in inputs]
    for each, tensors in zip(inputs[:-1], factors, strict=False):
        if compare(sample_of(tensors), sample_of(factors[-1])) is Relation.UNRELATED:
            raise CkptdError(
                f"{each.label} and {inputs[-1].label} hold LoRA factors of different runs, whose mean is "
                f"meaningless. Name PEFT's directories, with their {ADAPTER_CONFIG}, or merge each first"
            )
    return False


def _config(adapter: Input) -> dict[str, Any]:
    if not (config := read_config(adapter.path / ADAPTER_CONFIG)):
        raise DamagedError(f"cannot read the {ADAPTER_CONFIG} of {adapter.label}")
    return config


def _refusal(adapter: Input, why: str) -> CkptdError:
    return CkptdError(
        f"{adapter.label} cannot be averaged with adapters of other runs: {printable(why)}. "
        "Merge each adapter into its base model, and average those"
    )


def why_not_plain(config: Mapping[str, Any]) -> str:
    """Why this adapter does more than add B·A to the base model as it was saved, if it does."""
    if config.get("peft_type") != "LORA":
        return f"it is {config.get('peft_type')}, not plain LoRA"
    if variant := next((key for key, value in config.items() if value and _VARIANT.fullmatch(key)), None):
        return f"it sets {variant}, so it is not plain LoRA"
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        return f"its init_lora_weights, {start}, may have changed the base model"
    return ""


def _require_plain_lora(adapter: Input, config: dict[str, Any], newest: dict[str, Any]) -> None:
    if why := why_not_plain(config):
        raise _refusal(adapter, why)
    if key := next(
        (key for key in _MUST_AGREE if (config.get(key) or None) != (newest.get(key) or None)), None
    ):
        raise _refusal(adapter, f"its {key} differs")
    # The same model may be named by its path on one machine and by its name on another.
    bases = {Path(str(each.get("base_model_name_or_path") or "")).name for each in (config, newest)} - {""}
    if len(bases) > 1:
        raise _refusal(adapter, f"their base models differ ({' and '.join(sorted(bases))})")


def scaling(config: Mapping[str, Any], module: str, rank: int) -> float:
    """What PEFT multiplies this module's product by."""
    try:
        alphas = (
            alpha
            for pattern, alpha in (config.get("alpha_pattern") or {}).items()
            if regex.fullmatch(rf"(.*\.)?({pattern})", module, timeout=1)
        )
        return float(next(alphas, config.get("lora_alpha", 8))) / (
            math.sqrt(rank) if config.get("use_rslora") else rank
        )
    except (regex.error, TimeoutError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise DamagedError(f"an {ADAPTER_CONFIG} is damaged ({printable(error)})") from None


class JoinedAdapter:
    """Tensors beside the factors, such as a trained head, are averaged as usual through `others`."""

    def __init__(self, adapters: Sequence[Input], weights: Sequence[float], contents: Contents) -> None:
        self._newest, self._contents = adapters[-1], contents
        if contents == "full":
            raise CkptdError('no optimizer fits an adapter that joins several runs; use contents = "model"')
        configs = [_config(adapter) for adapter in adapters]
        self._config = configs[-1]
        factors = {name: match for name in self._newest.tensors if (match := FACTOR.fullmatch(name))}
        for adapter, config in zip(adapters, configs, strict=True):
            _require_plain_lora(adapter, config, self._config)
            if not factors or set(filter(FACTOR.fullmatch, adapter.tensors)) != factors.keys():
                raise _refusal(adapter, "they do not adapt the same modules")
        used = [each for each in zip(adapters, configs, weights, strict=True) if each[2]]
        self._ranks: dict[str, int] = {}
        self._joined = {name: self._join(name, match, used) for name, match in factors.items()}
        rest = [
            {name: t.arranged(()) for name, t in each.tensors.items() if name not in factors}
            for each in adapters
        ]
        self.others = Inputs(
            [Input(each.path, tensors) for each, tensors in zip(adapters, rest, strict=True)]
        )

    def _join(
        self, name: str, match: re.Match[str], used: Sequence[tuple[Input, dict[str, Any], float]]
    ) -> Tensor:
        module = match["module"].removeprefix("base_model.model.")
        axis = None if match["kind"] == ".bias" else "AB".index(match["side"])
        first_factor = f"{name[: match.start('side')]}A{'.weight' if match['kind'] else ''}"
        scaled = []
        for adapter, config, weight in used:
            tensor, rank = (
                adapter.tensors[name],
                adapter.tensors.get(first_factor, adapter.tensors[name]).shape[:1],
            )
            if _without(tensor, axis) != _without(self._newest.tensors[name], axis):
                raise _refusal(adapter, f"the tensor {name!r} has another shape")
            if not rank or (axis is not None and tensor.shape[axis : axis + 1] != rank):
                raise _refusal(adapter, f"the tensor {name!r} is not a plain factor")
            with naming(adapter):
                worst = worst_value(name, tensor)
            if worst:
                raise diverged(adapter, name, worst)
            scaled.append((tensor, 1.0 if axis == 0 else weight * scaling(config, module, rank[0])))
        shape = list(scaled[-1][0].shape)
        if axis is not None:
            self._ranks[module] = shape[axis] = sum(tensor.shape[axis] for tensor, _ in scaled)
        # The scaled factors would lose precision in a 16-bit type, and PEFT loads adapters as float32 anyway.
        return LoadedTensor(dtype="float32", shape=tuple(shape), load=partial(_combined, scaled, axis))

    def write(self, out: Path, values: Values) -> None:
        out.mkdir()
        for path in ModelFiles(self._newest.path).others if self._contents != "weights" else ():
            (out / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._newest.path / path, out / path)
        ((rank, _),) = Counter(self._ranks.values()).most_common(1)
        pattern = {f"^{re.escape(module)}": each for module, each in self._ranks.items() if each != rank}
        # With alpha equal to the rank PEFT scales by 1, since the scales are in the second factor already.
        changes = {"r": rank, "lora_alpha": rank, "rank_pattern": pattern, "alpha_pattern": pattern}
        config = self._config | changes | {"use_rslora": False, "init_lora_weights": True}
        (out / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))
        tensors = {**self.others.stored, **self._joined}
        safetensors.write_file(out / "adapter_model.safetensors", tensors, {"format": "pt"}, values)


def _without(tensor: Tensor, axis: int | None) -> list[int]:
    return [length for at, length in enumerate(tensor.shape) if at != axis]


def _combined(scaled: Sequence[tuple[Tensor, float]], axis: int | None) -> Numbers:
    arrays = [numbers(tensor).reshape(tensor.shape) * factor for tensor, factor in scaled]
    return np.asarray(np.sum(arrays, axis=0) if axis is None else np.concatenate(arrays, axis), "<f4")
