"""What a TensorFlow checkpoint holds and whether it is whole, read without TensorFlow."""

import math
import os
import re
import struct
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path

from msgspec import Struct

from ckptd.formats.common import limits
from ckptd.formats.common.dtypes import ITEM_SIZE
from ckptd.formats.common.files import InputFile, require_size
from ckptd.formats.common.names import OPTIMIZER_KEY, is_under
from ckptd.formats.tensorflow.table import damaged, fields, rows
from ckptd.model.errors import UnsupportedError
from ckptd.model.vocabulary import names_a_record

MAX_SHARDS = 99_999
# An average is a directory that holds one checkpoint with this prefix, and a state file that names it.
OUTPUT_PREFIX = "model.ckpt"
STATE_FILE = "checkpoint"

# By their numbers in TensorFlow's DataType. Strings, variants and the rest are only ever copied.
_DTYPES = {
    1: "float32",
    2: "float64",
    19: "float16",
    14: "bfloat16",
    8: "complex64",
    18: "complex128",
    24: "float8_e5m2",
    25: "float8_e4m3fn",
    26: "float8_e4m3fnuz",
    28: "float8_e5m2fnuz",
    6: "int8",
    5: "int16",
    3: "int32",
    9: "int64",
    10: "bool",
    4: "uint8",
    17: "uint16",
    22: "uint32",
    23: "uint64",
}
_SCALARS = {1: "<f", 2: "<d", 3: "<i", 9: "<q", 22: "<I", 23: "<Q"}
_VALUE_ENDING = "/.ATTRIBUTES/VARIABLE_VALUE"
_TF1_OPTIMIZER = re.compile(
    r"/(?:Adam\w*|Nadam\w*|LAMB\w*|Momentum\w*|RMSProp\w*|Ada(?:grad|delta|factor)\w*|Ftrl\w*|adam_[mv])$"
    r"|(?:^|/)beta[12]_power(?:_\d+)?$"
)


class Variable(Struct, frozen=True, gc=False):
    code: int
    shape: tuple[int, ...]
    shard: int
    offset: int
    size: int
    # A partitioned variable has no bytes of its own: each slice is an entry under a key that is no name.
    sliced: bool

    @property
    def dtype(self) -> str | None:
        return _DTYPES.get(self.code)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZE[self.dtype] if self.dtype else self.size


class Bundle:
    """Raises `CutShortError` unless the index and all the data are there."""

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        with InputFile(Path(f"{prefix}.index")) as file:
            entries = dict(rows(file))
        header = {number: value for number, value, _ in fields(entries.pop(b"", b""))}
        self._shards = header.get(1, 0)
        if not 0 < self._shards <= MAX_SHARDS:
            raise damaged(f"it counts {self._shards} data files")
        if header.get(2):
            raise UnsupportedError("it was written on a big-endian machine")
        parsed = {key: _variable(value) for key, value in entries.items()}
        self.size = self._check_data(parsed.values())
        try:
            self.variables = {key.decode(): entry for key, entry in parsed.items() if key[0]}
        except UnicodeDecodeError:
            raise damaged("a name is not UTF-8") from None
        if any(math.prod(entry.shape) > self.size for entry in self.variables.values()):
            raise damaged("a tensor is larger than all the data")
        self.optimizer = _optimizer_state(self.variables)

    def weights(self, weights_key: Sequence[str]) -> dict[str, Variable]:
        """The numeric variables under these keys, or else all but optimizer state, counters and scores."""
        numeric = {name: entry for name, entry in self.variables.items() if entry.dtype}
        return {name: entry for name, entry in numeric.items() if is_under(name, weights_key)} or {
            name: entry
            for name, entry in numeric.items()
            if name not in self.optimizer and (entry.shape or not names_a_record(_short(name).split("/")[-1]))
        }

    def scalars(self) -> dict[str, float]:
        """The variables that hold one number, those nearest to the top first."""
        found = [
            (name, entry)
            for name, entry in self.variables.items()
            if not entry.shape and not entry.sliced and entry.code in _SCALARS
        ]
        values = {}
        for name, entry in islice(sorted(found, key=lambda item: _depth(item[0])), limits.MAX_FIELDS):
            with InputFile(self.data_path(entry.shard)) as file:
                (value,) = struct.unpack(_SCALARS[entry.code], file.read(entry.offset, entry.size))
            values[_short(name)] = float(value)
        return values

    def data_path(self, shard: int) -> Path:
        return Path(f"{self.prefix}.data-{shard:05d}-of-{self._shards:05d}")

    def _check_data(self, entries: Collection[Variable]) -> int:
        ends: dict[int, int] = {}
        for entry in entries:
            if entry.shard >= self._shards:
                raise damaged("an entry names a data file past the last")
            if not entry.sliced:
                ends[entry.shard] = max(ends.get(entry.shard, 0), entry.offset + entry.size)
        for shard, end in ends.items():
            require_size(self.data_path(shard), end)
        return sum(ends.values())


def state_text(name: str) -> str:
    """A state file that names the checkpoint beside it, so that the directory can be moved."""
    quoted = "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}"
        for byte in os.fsencode(name)
    )
    return f'model_checkpoint_path: "{quoted}"\nall_model_checkpoint_paths: "{quoted}"\n'


def _variable(message: bytes) -> Variable:
    numbers, shape = {}, []
    for number, value, nested in fields(message):
        numbers[number] = value
        if number == 2:
            axes = (axis for field, _, axis in fields(nested) if field == 2)
            shape = [_length(axis) for axis in islice(axes, limits.MAX_DIMENSIONS + 1)]
    limits.enforce(len(shape), limits.MAX_DIMENSIONS, "the number of a tensor's dimensions")
    code, shard, offset, size = (numbers.get(number, 0) for number in (1, 3, 4, 5))
    entry = Variable(code, tuple(shape), shard, offset, size, sliced=7 in numbers)
    if not entry.sliced and entry.nbytes != size:
        raise damaged("a tensor's shape does not fit its bytes")
    return entry


def _length(axis: bytes) -> int:
    return next((value for number, value, _ in fields(axis) if number == 1), 0)


def _short(name: str) -> str:
    return name.removesuffix(_VALUE_ENDING)


def _depth(name: str) -> int:
    return _short(name).count("/")


def _optimizer_state(names: Collection[str]) -> set[str]:
    paths = {_short(name) for name in names if name.endswith(_VALUE_ENDING)}
    # An optimizer under any attribute's name shows itself by its counter.
    roots = {
        root
        for root, _, last in (path.rpartition("/") for path in paths)
        if last == "_iterations"
        or (last == "iter" and f"{root}/learning_rate" in paths)
        or (
            last in ("iter", "iterations", "beta1_power") and OPTIMIZER_KEY.fullmatch(root.rpartition("/")[2])
        )
    }

    def is_state(name: str) -> bool:
        if not name.endswith(_VALUE_ENDING):
            return _TF1_OPTIMIZER.search(name) is not None
        if "/.OPTIMIZER_SLOT/" in name:
            return True
        # A variable is named for the shortest path to it, which for a Keras layer's leads through this list.
        if "/_trainable_variables/" in name:
            return False
        parts = _short(name).split("/")
        return any("/".join(parts[:end]) in roots for end in range(1, len(parts)))

    return set(filter(is_state, names))
