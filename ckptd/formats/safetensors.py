"""One safetensors file: an 8-byte length, a JSON header, then the tensors' bytes with no gaps."""

import glob
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path

import msgspec
from msgspec import Struct

from ckptd.formats.common import limits
from ckptd.formats.common.dtypes import FLOATS, ITEM_SIZE
from ckptd.formats.common.files import InputFile, created, read_through, write_at
from ckptd.formats.common.limits import CutShortError, LimitError
from ckptd.formats.common.names import (
    ONE_RANK,
    digests,
    is_under,
    names_a_model,
    part_of_a_model,
    suggest_roles,
)
from ckptd.formats.common.optimizers import optimizer_state
from ckptd.formats.common.tensors import StoredTensor, Tensor
from ckptd.formats.protocol import Inspection, Probe, Values
from ckptd.model.errors import DamagedError, UnsupportedError
from ckptd.model.run import Contents, State
from ckptd.model.text import printable

NAME = "safetensors"

_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"C{bits}": f"complex{bits}" for bits in (64, 128)},
}
# The bits of one element, in the types that pack several into a byte.
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
CODES = {dtype: code for code, dtype in _DTYPES.items()}


class HeaderEntry(Struct, frozen=True, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


_decode_header = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_entry = msgspec.json.Decoder(HeaderEntry).decode
_decode_metadata = msgspec.json.Decoder(dict[str, str] | None).decode


class SafetensorsFile:
    def __init__(self, file: InputFile, weights_key: Sequence[str] = (), is_model: bool = False) -> None:
        """If it `is_model`, as in a model's directory, none of its tensors is taken for an optimizer's."""
        self._file = file
        length = int.from_bytes(file.read(0, 8), "little")
        limits.enforce(length, limits.MAX_HEADER_BYTES, "the size of its header")
        self.metadata, self._entries = _parse(file.read(8, length))
        self.stored = {name: _tensor(name, entry, file, 8 + length) for name, entry in self._entries.items()}
        self._end = 8 + length + _data_size(self._entries)
        self.optimizer = (
            set() if is_model else optimizer_state({name: t.shape for name, t in self.stored.items()})
        )
        self.chosen = [name for name in self.stored if is_under(name, weights_key)] if weights_key else []
        names = self.chosen or [name for name in self.stored if name not in self.optimizer]
        self.optimizer -= set(self.chosen)
        self.tensors = {name: self.stored[name] for name in names}

    @property
    def missing(self) -> str:
        size = self._file.size
        return f"it is cut short: {size:,} bytes of {self._end:,}" if size < self._end else ""

    @property
    def refused(self) -> str:
        """Why the safetensors library would not load it, though all its tensors are there."""
        if (surplus := self._file.size - self._end) > 0:
            return f"it has {surplus:,} bytes after its last tensor, so safetensors refuses it"
        wide = next((name for name, entry in self._entries.items() if entry.dtype == "C128"), None)
        return f"{wide!r} is complex128, a type that safetensors does not have" if wide else ""

    def write(self, out: Path, contents: Contents, values: Values) -> None:
        kept = {
            name: tensor
            for name, tensor in self.stored.items()
            if contents == "full"
            or name in self.tensors
            or (contents == "model" and name not in self.optimizer)
        }
        write_file(out, kept, self.metadata, values, self._entries)

    def rest(self) -> dict[str, Tensor | None]:
        others = self.stored.keys() - self.tensors.keys()
        return {name: None if name in self.optimizer else self.stored[name] for name in others}

    def optimizer_tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.stored.items() if name in self.optimizer}

    def verify(self, rest: bool) -> None:
        for name, tensor in self.stored.items():
            if rest and name not in self.tensors and name not in self.optimizer:
                read_through(self._file, tensor.offset, tensor.nbytes)


def claims(probe: Probe) -> bool:
    # The header's length is below 4 GB, and its JSON object starts with a name or is empty.
    return probe.head[4:9] == b"\0\0\0\0{" and probe.head[9:].lstrip()[:1] in (b'"', b"}", b"")


def inspect(path: Path, weights_key: Sequence[str]) -> Inspection:
    with InputFile(path, may_change=True) as file:
        source = SafetensorsFile(file, weights_key)
    texts = {
        key: text
        for key, text in (source.metadata or {}).items()
        if max(len(key), len(text)) <= limits.MAX_TEXT_LENGTH
    }
    fields = {}
    for key, text in islice(texts.items(), limits.MAX_FIELDS):
        with suppress(ValueError):
            fields[key] = float(text)
    is_one_ranks = _is_one_ranks(path, source)
    beside_optimizer = bool(source.optimizer) and any(t.dtype in FLOATS for t in source.tensors.values())
    return Inspection(
        format=NAME,
        state=State.INCOMPLETE if source.missing else State.UNREADABLE if source.refused else State.COMPLETE,
        problem=source.missing or source.refused,
        has_weights=bool(source.chosen) or beside_optimizer or names_a_model(source.tensors),
        has_tensors=bool(source.stored),
        has_optimizer=bool(source.optimizer),
        weights_bytes=sum(tensor.nbytes for tensor in source.tensors.values()),
        digests=digests({name: tensor.shape for name, tensor in source.tensors.items()}),
        has_roles=suggest_roles(source.tensors),
        suffix=".safetensors",
        not_averaged=ONE_RANK if is_one_ranks else part_of_a_model(source.tensors),
        fields=fields,
        texts=dict(islice(texts.items(), limits.MAX_TEXTS)),
    )


def open_source(
    path: Path, weights_key: Sequence[str], stack: ExitStack, is_model: bool = False
) -> SafetensorsFile:
    source = SafetensorsFile(stack.enter_context(InputFile(path)), weights_key, is_model)
    if source.missing:
        raise CutShortError(source.missing)
    if source.refused:
        raise DamagedError(source.refused)
    if _is_one_ranks(path, source):
        raise UnsupportedError(ONE_RANK)
    return source


def _is_one_ranks(path: Path, source: SafetensorsFile) -> bool:
    """torch's writer for Hugging Face records where each rank's part of a tensor starts.

    The first rank's parts all start at zero, as whole tensors do, so only the next rank's file shows them up.
    """
    offsets = (source.metadata or {}).get("DCP_SHARDING_INFO")
    if offsets is None:
        return False
    if re.search(r'"saved_offsets":\s*\[[\s0,]*[1-9]', offsets):
        return True
    return (
        path.name.startswith("shard-")
        and len(list(path.parent.glob(f"shard-*-{glob.escape(path.name[12:])}"))) > 1
    )


def write_file(
    out: Path,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str] | None,
    values: Values,
    like: Mapping[str, HeaderEntry] | None = None,
) -> None:
    """Write row-major tensors. `like` gives their types and shapes as another header spelt them."""
    for name, tensor in tensors.items():
        if tensor.dtype not in CODES or tensor.dtype == "complex128":
            raise UnsupportedError(f"the tensor {name!r} is {tensor.dtype}, which safetensors cannot hold")
    with laid_out(out, tensors, metadata, like) as (fd, offsets):
        values.place(fd, [(tensors[name], offset) for name, offset in offsets.items()])


@contextmanager
def laid_out(
    out: Path,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str] | None,
    like: Mapping[str, HeaderEntry] | None = None,
) -> Iterator[tuple[int, dict[str, int]]]:
    """A new file with its header written, and the offset at which each tensor's bytes belong."""
    entries = {}
    end = 0
    # The widest type comes first, so that every tensor is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -ITEM_SIZE[item[1].dtype]):
        code, shape = (like[name].dtype, like[name].shape) if like else (CODES[tensor.dtype], tensor.shape)
        entries[name] = HeaderEntry(code, shape, (end, end + tensor.nbytes))
        end += tensor.nbytes
    text = msgspec.json.encode(entries if metadata is None else {"__metadata__": metadata, **entries})
    text += b" " * (-len(text) % 8)
    with created(out) as fd:
        write_at(fd, 0, len(text).to_bytes(8, "little") + text)
        yield fd, {name: 8 + len(text) + entry.data_offsets[0] for name, entry in entries.items()}


def _parse(text: bytes) -> tuple[dict[str, str] | None, dict[str, HeaderEntry]]:
    """The metadata, and the entries in the order of their bytes."""
    # Decoding takes many times the text's memory, so the keys are counted first. A tensor has four.
    if text.count(b'":') > 8 * limits.MAX_TENSORS:
        raise LimitError("the number of its tensors", limits.MAX_TENSORS)
    try:
        header = _decode_header(text)
        limits.enforce(len(header), limits.MAX_TENSORS, "the number of its tensors")
        metadata = _decode_metadata(header.pop("__metadata__", b"null"))
        entries = [(name, _decode_entry(raw)) for name, raw in header.items()]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedError(f"its header is damaged ({printable(error)})") from None
    return metadata, dict(sorted(entries, key=lambda item: item[1].data_offsets))


def _data_size(entries: Mapping[str, HeaderEntry]) -> int:
    end = 0
    for name, entry in entries.items():
        if entry.data_offsets[0] != end or entry.data_offsets[1] < end:
            raise DamagedError(f"its header is damaged ({name[:200]!r} does not start where the last ends)")
        end = entry.data_offsets[1]
    return end


def _tensor(name: str, entry: HeaderEntry, file: InputFile, data_start: int) -> StoredTensor:
    start, end = entry.data_offsets
    limits.enforce(len(entry.shape), limits.MAX_DIMENSIONS, "the number of a tensor's dimensions")
    limits.enforce(len(name), limits.MAX_NAME_LENGTH, "the length of a tensor's name")
    dtype = _DTYPES.get(entry.dtype)
    offset = data_start + start
    bits = 8 * ITEM_SIZE[dtype] if dtype else _PACKED_BITS.get(entry.dtype)
    if bits is None:
        raise DamagedError(f"its header is damaged ({name!r} has the unknown type {entry.dtype[:20]!r})")
    if min(entry.shape, default=0) < 0 or math.prod(entry.shape) * bits != 8 * (end - start):
        raise DamagedError(f"its header is damaged (the shape of {name!r} does not fit its bytes)")
    if dtype is None:
        return StoredTensor(dtype="uint8", shape=(end - start,), kind="fixed", blob=file, offset=offset)
    return StoredTensor(dtype=dtype, shape=entry.shape, blob=file, offset=offset)
