"""Writes any checkpoint's weights as plain safetensors, as `from_pretrained` and servers load them."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ckptd.averaging.planning import Inputs, Mixture
from ckptd.averaging.values import are_equal
from ckptd.formats import safetensors
from ckptd.formats.dtypes import ITEM_SIZE, REAL_PART
from ckptd.formats.names import is_under, names_a_model, plain_names
from ckptd.formats.protocol import NestedSource, TensorSource, Values
from ckptd.formats.tensors import Tensor
from ckptd.model.errors import CkptdError, DamagedError, UnsupportedError
from ckptd.model.run import Export
from ckptd.model.text import listed, printable

_CONFIGS = ("config.json", "adapter_config.json")
_COMPANION = re.compile(
    r"(?:(?:adapter|generation|\w*processor)_)?config\.json|(?:modeling|configuration)_\w+\.py"
)
_TOKENIZER = re.compile(
    r"tokenizer\w*\.\w+|\w+_tokens(?:_map)?\.json|vocab\.\w+|merges\.txt|chat_template\.\w+"
    r"|(?:spiece|spm|sentencepiece)[\w.]*\.model|\w+\.tiktoken|tokenization_\w+\.py"
)
# A directory of this name is a save, or holds a run's saves, so the run is further up.
_BELOW_A_RUN = re.compile(r"checkpoint.*|.*(?:step|iter|iteration|epoch|ckpt)[-_=]?\d+")
_MORE_WRAPPERS = re.compile(r"(?<![^.])_(?:checkpoint|fsdp)_wrapped_module\.")
_METADATA = {"format": "pt"}


class ExportWriter:
    """Turns the plan of an average in its input's format into that of an export, and writes it."""

    def __init__(
        self, path: Path, source: TensorSource, settings: Export, weights_key: Sequence[str]
    ) -> None:
        self._settings = settings
        self._places = [] if settings.one_file else _places(path, settings.like)
        self._config_dir = next(filter(_has_config, self._places), None)
        self._config = _read_config(self._config_dir)
        # This maps the source's name of each tensor that is written to its name in the output.
        self._names = _untied(_own_names(path, source, weights_key), source.tensors, self._config)
        # The output's tensors, by their names in the source.
        self.tensors: dict[str, Tensor] = {}

    @property
    def warning(self) -> str:
        if self._settings.one_file or self._config_dir:
            return ""
        return "no config.json was found, so the export holds only weights; --like DIR says where one is"

    def converted(self, inputs: Inputs, mixture: Mixture) -> Mixture:
        """Row-major tensors in the type that was asked for. One with a role keeps its type."""
        parts = {}
        for name in self._names:
            tensor = inputs.stored[name]
            if tensor.kind == "fixed" or tensor.encoding:
                raise UnsupportedError(
                    f"the tensor {name!r} is sparse, packed or lazy, which safetensors cannot hold"
                )
            if tensor not in mixture.parts:
                self.tensors[name] = mixture.replacements.get(tensor, tensor).arranged(())
                continue
            is_convertible = tensor.dtype not in REAL_PART and ITEM_SIZE[tensor.dtype] > 1
            dtype = self._settings.dtype if is_convertible else None
            self.tensors[name] = target = Tensor(dtype=dtype or tensor.dtype, shape=tensor.shape)
            parts[target] = inputs.arranged(name, mixture.parts[tensor], ())
        return Mixture(parts, mixture.weights)

    def write(self, out: Path, values: Values) -> None:
        tensors = {self._names[name]: tensor for name, tensor in self.tensors.items()}
        if self._settings.one_file:
            safetensors.write_file(out, tensors, _METADATA, values)
            return
        out.mkdir()
        self._copy_companions(out)
        if (out / "adapter_config.json").exists():
            safetensors.write_file(out / "adapter_model.safetensors", tensors, _METADATA, values)
            return
        shards = _shards(tensors, self._settings.max_shard_size)
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(shards, 1):
            file = (
                f"model-{number:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else "model.safetensors"
            )
            safetensors.write_file(out / file, shard, _METADATA, values)
            weight_map |= dict.fromkeys(shard, file)
        if shards[1:]:
            size = sum(tensor.nbytes for tensor in tensors.values())
            index = {"metadata": {"total_size": size}, "weight_map": weight_map}
            (out / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))

    def _copy_companions(self, out: Path) -> None:
        if self._config_dir is None:
            return
        # A save may have its config, while only its run has the tokenizer. Two tokenizers are never mixed.
        places = self._places[self._places.index(self._config_dir) :]
        tokenizer = next(filter(None, (_files_in(place, _TOKENIZER) for place in places)), [])
        for path in (*_files_in(self._config_dir, _COMPANION), *tokenizer):
            shutil.copyfile(path, out / path.name)
        if self._settings.dtype and "model_type" in self._config:
            # Transformers loads in the type that the config states. Its key was `torch_dtype` before 4.56.
            keys = [key for key in ("dtype", "torch_dtype") if key in self._config] or ["dtype"]
            config = self._config | dict.fromkeys(keys, self._settings.dtype)
            (out / "config.json").write_text(json.dumps(config, indent=2))


def _places(path: Path, like: str | None) -> list[Path]:
    """Where the model's config and tokenizer may be, nearest first: in the checkpoint, and up to its run."""
    if like is not None:
        if not _has_config(Path(like)):
            raise CkptdError(
                f"{printable(like)} holds no config.json: --like names a saved model's directory"
            )
        return [Path(like)]
    places = [path, path / "huggingface", path.parent]
    while _BELOW_A_RUN.fullmatch(places[-1].name):
        places.append(places[-1].parent)
    return places


def _has_config(directory: Path) -> bool:
    return any((directory / name).is_file() for name in _CONFIGS)


def _files_in(directory: Path, names: re.Pattern[str]) -> list[Path]:
    return [path for path in directory.glob("*") if names.fullmatch(path.name) and path.is_file()]


def _read_config(directory: Path | None) -> dict[str, Any]:
    if directory is None or not (path := directory / "config.json").is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise DamagedError(f"{printable(path)} is damaged ({printable(error)})") from None


def _own_names(path: Path, source: TensorSource, weights_key: Sequence[str]) -> dict[str, str]:
    """The one model's tensors, each with the name that the model itself has for it."""
    models: dict[str, dict[str, str]] = defaultdict(dict)
    is_chosen = any(is_under(name, weights_key) for name in source.tensors)
    for name, tensor in source.tensors.items():
        model, own = source.split_name(name) if isinstance(source, NestedSource) else ("", name)
        key = next((key for key in weights_key if is_under(name, [key])), None)
        # A key may reach into the names, as "state_dict/model" does for a Lightning module's attribute.
        if key and len(model) < len(key) < len(name) and len(weights_key) == 1:
            model, own = key, name[len(key) + 1 :]
        if tensor.kind != "extra" and (key or not is_chosen):
            models[model][name] = own
    chosen = [model for model, names in models.items() if names_a_model(list(names.values()))] or list(models)
    # `from_pretrained` reads only the directory's own model, whatever other files lie beside it.
    if "" in chosen and all(
        model.endswith((".safetensors", ".bin", ".pt", ".pth")) for model in chosen if model
    ):
        chosen = [""]
    if len(chosen) != 1:
        raise CkptdError(
            f"{printable(path)} holds several models ({printable(listed(chosen, 5))}): "
            "choose the one to export with weights_key"
        )
    own_names = models[chosen[0]]
    plain = plain_names(list(own_names.values()))
    return {name: _MORE_WRAPPERS.sub("", plain[own]) for name, own in own_names.items()}


def _untied(
    names: Mapping[str, str], tensors: Mapping[str, Tensor], config: Mapping[str, Any]
) -> dict[str, str]:
    """Transformers stores a tied weight once, under its first name, and ties it again on loading."""
    head = next((name for name, own in names.items() if own == "lm_head.weight"), None)
    # A config that is silent about it comes from a release in which tying was the default.
    is_tied = config.get("tie_word_embeddings", "model_type" in config or None)
    first_names: dict[Tensor, str] = {}
    for name in sorted(names, key=lambda name: name == head):
        first_names.setdefault(tensors[name], name)
    # Against its config, a head would not be tied again, and would be loaded with random values.
    kept = {
        name: own
        for name, own in names.items()
        if first_names[tensors[name]] == name or (name == head and is_tied is False)
    }
    # Sharded checkpoints store a tied weight twice.
    others = (tensors[name] for name in kept if name != head)
    if is_tied and head and head in kept and any(are_equal(other, tensors[head]) for other in others):
        del kept[head]
    return kept


def _shards(tensors: Mapping[str, Tensor], most: int) -> list[dict[str, Tensor]]:
    """A tensor that is larger than a shard gets one of its own."""
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > most:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    return shards
