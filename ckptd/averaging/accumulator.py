"""A running average's state: a safetensors file of each floating-point weight, one size wider."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec

from ckptd.averaging.inputs import Input, match
from ckptd.formats import safetensors
from ckptd.formats.dtypes import FLOATS, REAL_PART
from ckptd.formats.files import InputFile
from ckptd.formats.protocol import Values
from ckptd.formats.tensors import Tensor
from ckptd.model.errors import DamagedError
from ckptd.model.text import printable

_VERSION_KEY, _VERSION = "ckptd.accumulator", "1"
_INDEX_KEY = "ckptd.index"


class _Index(msgspec.Struct):
    # Tied names are stored once: each further name, with the one that is stored.
    ties: dict[str, str]
    extras: list[str]


def open_accumulator(path: Path, stack: ExitStack) -> Input:
    try:
        file = safetensors.SafetensorsFile(stack.enter_context(InputFile(path)))
        if file.missing:
            raise DamagedError(file.missing)
        metadata = file.metadata or {}
        if metadata.get(_VERSION_KEY) != _VERSION:
            raise DamagedError("it is not one that this version of ckptd wrote")
        index = msgspec.json.decode(metadata[_INDEX_KEY], type=_Index)
        for name in index.extras:
            file.stored[name].kind = "extra"
        return Input(path, file.stored | {name: file.stored[first] for name, first in index.ties.items()})
    except (DamagedError, KeyError, msgspec.DecodeError) as error:
        raise DamagedError(
            f"cannot read the running average {printable(path)}: {printable(error)}"
        ) from error


def floats_of(checkpoint: Input) -> Input:
    """Only what an accumulator holds."""
    tensors = checkpoint.tensors.items()
    return Input(checkpoint.path, {name: t for name, t in tensors if t.dtype in FLOATS and t.kind != "fixed"})


def plan(inputs: Sequence[Input]) -> tuple[dict[str, Tensor], dict[Tensor, list[Tensor]]]:
    """The new accumulator's tensors by name, and the parts of each, one from each input."""
    *older, newest = map(floats_of, inputs)
    targets: dict[Tensor, Tensor] = {}
    parts: dict[Tensor, list[Tensor]] = {}
    for tensor, others in match(newest, older).items():
        targets[tensor] = target = Tensor(dtype=_wider(tensor.dtype), shape=tensor.shape, kind=tensor.kind)
        parts[target] = [part.arranged(()) for part in (*others, tensor)]
    return {name: targets[tensor] for name, tensor in newest.tensors.items() if tensor in targets}, parts


def _wider(dtype: str) -> str:
    narrow = FLOATS[dtype] not in ("float32", "float64")
    if dtype in REAL_PART:
        return "complex64" if narrow else "complex128"
    return "float32" if narrow else "float64"


def write(out: Path, tensors: Mapping[str, Tensor], values: Values) -> None:
    first: dict[Tensor, str] = {}
    ties = {name: first[tensor] for name, tensor in tensors.items() if first.setdefault(tensor, name) != name}
    index = _Index(ties, [name for tensor, name in first.items() if tensor.kind == "extra"])
    metadata = {_VERSION_KEY: _VERSION, _INDEX_KEY: msgspec.json.encode(index).decode()}
    safetensors.write_file(out, {name: tensor for tensor, name in first.items()}, metadata, values)
