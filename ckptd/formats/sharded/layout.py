"""Sorts the files of a model's directory into weights, trainer state and the rest, mostly by name."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import msgspec
from msgspec import Struct

from ckptd.formats import pytorch, safetensors
from ckptd.formats.common import limits
from ckptd.formats.common.files import InputFile, is_file_name, require_size
from ckptd.formats.common.limits import CutShortError, LimitError
from ckptd.formats.detection import inspect_among
from ckptd.formats.protocol import Format
from ckptd.formats.ranks import RANKS_COPY, has_rank_file
from ckptd.model.errors import DamagedError
from ckptd.model.layout import AVERAGED
from ckptd.model.run import State
from ckptd.model.text import printable

FILE_FORMATS: tuple[Format, ...] = (safetensors, pytorch)
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
CONFIGS = (CONFIG, ADAPTER_CONFIG)
MAX_FILES = 20_000
# Models lie in subdirectories such as `unet/` or `1_Pooling/`, and are looked for this far down.
MAX_LEVELS = 2

WEIGHTS = re.compile(
    r"(?P<stem>model|pytorch_model|adapter_model|diffusion_pytorch_model|pytorch_lora_weights)"
    r"(?P<variant>\.\w+)?(?P<shard>-\d+-of-\d+)?\.(?P<kind>safetensors|bin)"
    r"(?P<index>\.index(?P<index_variant>\.\w+)?\.json)?"
)
# With one of these at the top, all below is one save, and the weights may all be in subdirectories.
SAVE_MARKERS = frozenset({"model_index.json", "random_states_0.pkl", "trainer_state.json", "modules.json"})
_NUMBERED = re.compile(r"(?<!fp|bf)(?<!\d)\d")
_NESTED_CHECKPOINT = re.compile(r"checkpoint[-_]\d+")
# Only a trainer that resumes reads these.
_STATE = re.compile(
    r"(?:rank\d+-of-\d+-)?(?:optimizer|scheduler|scaler|rng_state|random_states|sampler|dl_state_dict"
    r"|custom_checkpoint|training_args)(?:_\d+)?\.(?:pt|pth|bin|pkl)"
    r"|trainer_state\.json|latest|zero_to_fp32\.py"
)
# These hold no model, but they are part of the stamps that released versions have stored.
_STAMPED = re.compile(r".*\.model|(?:sampler|pytorch_model_fsdp).*\.bin|custom_checkpoint_\d+\.pkl")
# These hold the same weights for another library, and a copy of one would pass for the average.
_EXPORTS = (".h5", ".msgpack", ".onnx", ".onnx_data", ".gguf", ".ot", ".tflite")
_TENSOR_FILES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")


class _ShardIndex(Struct):
    weight_map: dict[str, str]


class ModelPart(Struct, frozen=True):
    """One model's weights. Paths are relative to the directory."""

    # This goes in front of its tensors' names. It does not depend on how they are stored.
    prefix: str
    # Each file, with the tensors that the index expects of it.
    files: dict[PurePath, list[str]]
    index: PurePath | None = None
    # Its files have a name under which a library loads a model, so they hold nothing else.
    is_named: bool = True


class ModelFiles:
    """Raises `CutShortError` if a shard or an index is missing, unless it is asked `without_weights`.

    If it `is_flat`, as for a run, neither its subdirectories nor its other files of tensors are listed.
    """

    def __init__(self, root: Path, without_weights: bool = False, is_flat: bool = False) -> None:
        self.root, self._levels = root, 0 if is_flat else MAX_LEVELS
        self.parts: list[ModelPart] = []
        self.state: list[PurePath] = []
        self.rank_state: list[PurePath] = []
        self.others: list[PurePath] = []
        self.stamped: list[PurePath] = []
        # It is a run that ended with a final model, not one save.
        self.holds_checkpoints = False
        self._seen = 0

        candidates: dict[str, list[tuple[PurePath, re.Match[str]]]] = {}
        loose = []
        for path in self._walk(PurePath()):
            if match := WEIGHTS.fullmatch(path.name):
                stem = match["stem"].replace("pytorch_model", "model")
                model = path.with_name(stem + (match["variant"] or match["index_variant"] or ""))
                candidates.setdefault(str(model), []).append((path, match))
            elif _STATE.fullmatch(path.name):
                self.state.append(path)
            elif without_weights and has_rank_file([path.name]):
                self.rank_state.append(path)
            elif path.suffix in _TENSOR_FILES:
                loose += [] if is_flat else [path]
            elif path.suffix not in _EXPORTS:
                self.others.append(path)
        if not (candidates or without_weights):
            raise CutShortError("it holds no file of weights")
        for name, found in () if without_weights else candidates.items():
            self.parts.append(self._part("" if name in ("model", "adapter_model") else f"{name}/", found))
        self.optimizers = [path for path in self.state if "optimizer" in path.name]
        for path in loose:
            self._add_loose(path)
        if not any((root / marker).exists() for marker in SAVE_MARKERS):
            self.holds_checkpoints |= any(_NUMBERED.search(part.prefix) for part in self.parts)

    def _walk(self, directory: PurePath) -> Iterator[PurePath]:
        names = sorted(os.listdir(self.root / directory))
        self._seen += len(names) * bool(self._levels)
        limits.enforce(self._seen, MAX_FILES, "the number of its files")
        for name in names:
            path = self.root / directory / name
            if name.startswith(".") or name in (AVERAGED, "runs"):
                continue
            if _STAMPED.fullmatch(name) or (WEIGHTS.fullmatch(name) and path.suffix != ".json"):
                self.stamped.append(directory / name)
            if _NESTED_CHECKPOINT.fullmatch(name):
                self.holds_checkpoints = True
            elif RANKS_COPY.fullmatch(name) or _holds_unconsolidated(path):
                self.rank_state.append(directory / name)
            elif path.is_file():
                yield directory / name
            elif path.is_dir() and not path.is_symlink() and len(directory.parts) < self._levels:
                yield from self._walk(directory / name)

    def _part(self, prefix: str, found: list[tuple[PurePath, re.Match[str]]]) -> ModelPart:
        """Of several copies of one model, the one that `from_pretrained` reads."""
        path, match = min(
            found, key=lambda item: (bool(item[1]["shard"]), item[1]["kind"] == "bin", bool(item[1]["index"]))
        )
        if match["shard"]:
            raise CutShortError(f"{printable(path)} has no index")
        if not match["index"]:
            return ModelPart(prefix, {path: []})
        files: dict[PurePath, list[str]] = {}
        for shard, names in _read_index(self.root, path).items():
            require_size(self.root / path.parent / shard, 1)
            files[path.parent / shard] = names
        return ModelPart(prefix, files, path)

    def _add_loose(self, path: PurePath) -> None:
        """A file under a name of the user's own may be a further model, such as an EMA copy or a head."""
        if any(path in part.files for part in self.parts):
            return
        found = inspect_among(self.root / path, FILE_FORMATS)
        if found and (found.has_weights or found.state is State.INCOMPLETE):
            self.parts.append(ModelPart(f"{path}/", {path: []}, is_named=False))
        elif found and found.has_optimizer:
            self.state.append(path)
            self.optimizers.append(path)
        else:
            self.others.append(path)


def _holds_unconsolidated(path: Path) -> bool:
    """torch's writer for Hugging Face leaves the ranks' files there once it has consolidated them."""
    return path.name == "sharded" and path.is_dir() and has_rank_file(os.listdir(path), "dcp-safetensors")


def read_config(path: Path) -> dict[str, Any]:
    """As Transformers and PEFT read one. It is empty if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError, RecursionError) as error:
        raise DamagedError(f"{printable(path)} is damaged ({printable(error)})") from None


def _read_index(root: Path, path: PurePath) -> dict[str, list[str]]:
    with InputFile(root / path) as file:
        limits.enforce(file.size, limits.MAX_HEADER_BYTES, "the size of its index")
        text = file.read(0, file.size)
    if text.count(b'":') > 2 * limits.MAX_TENSORS:
        raise LimitError("the number of its tensors", limits.MAX_TENSORS)
    try:
        index = msgspec.json.decode(text, type=_ShardIndex)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if "truncated" in str(error):
            raise CutShortError(f"{printable(path)} is cut short") from None
        raise DamagedError(f"{printable(path)} is damaged ({printable(error)})") from None
    shards: dict[str, list[str]] = {}
    for name, shard in index.weight_map.items():
        shards.setdefault(shard, []).append(name)
    if not shards:
        raise DamagedError(f"{printable(path)} names no tensors")
    for shard in shards:
        if not is_file_name(shard):
            raise DamagedError(f"{printable(path)} names {shard[:200]!r}, which is not a file beside it")
    return shards
