"""Overwrites the credentials in a checkpoint's file as it is copied.

A loader needs the file, so the copy keeps its size, its syntax and its tensors.
"""

import pickletools
import re
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import BinaryIO
from zipfile import BadZipFile, ZipFile, ZipInfo

from ckptd.formats.dcp.metadata import Metadata, SavedChunk
from ckptd.model.errors import CkptdError
from ckptd.remote.transfer import Patches, patched
from ckptd.system.secrets import credentials_in, is_one_of_keys, is_stored_credential, overwritten

_Span = tuple[int, int]
# Of a pickle: a string, or else the first few strings in a container.
_Value = _Span | list[_Span]

_MAX_TEXT_BYTES, _MAX_STRUCTURE_BYTES = 4 << 20, 64 << 20
# The opcodes of strings, with the bytes of the opcode and the length that come before the text.
_STRINGS = {"SHORT_BINUNICODE": 2, "BINUNICODE": 5}
_LISTS = re.compile("APPEND|TUPLE")
# In a list of arguments, the value follows `--api-key` or `WANDB.API_KEY`.
_FLAG = re.compile(r"--[\w.-]+|[A-Z_]+\.[A-Z_.]+")
_MOST_NESTED = 8
# torch's older format has three small pickles before the one with the checkpoint.
_LEGACY_PICKLES = 4


def patches_for(file: BinaryIO, items: Sequence[tuple[str, SavedChunk]] = ()) -> Patches:
    """Looks in small texts, pickles, the header of safetensors, and the pickles and texts of a zip.

    `items` are those of a distributed checkpoint's values that this file holds, by their names.
    """
    if items:
        return dict(each for name, chunk in items for each in _in_item(file, name, chunk))
    head = file.read(4096)
    file.seek(0)
    if head.startswith(b"PK\3\4"):
        return dict(_in_zip(file))
    if head[5:9] == b"\0\0\0{":
        data = file.read(min(8 + int.from_bytes(head[:8], "little"), _MAX_STRUCTURE_BYTES))
        return _overwritten(data, _in_text(data))
    if re.match(rb"\x80[\x02-\x05]", head):
        return _overwritten(data := file.read(_MAX_TEXT_BYTES), _in_pickles(data))
    is_text = b"\0" not in head and len(data := file.read(_MAX_TEXT_BYTES + 1)) <= _MAX_TEXT_BYTES
    return _overwritten(data, _in_text(data)) if is_text and b"\0" not in data else {}


def values_by_file(directory: Path) -> dict[str, list[tuple[str, SavedChunk]]]:
    """Where a distributed checkpoint has the values that are no tensors."""
    found = defaultdict(list)
    with suppress(CkptdError):
        for name, item in Metadata(directory).items.items():
            for chunk in () if item.dtype else item.chunks:
                found[chunk.file].append((name, chunk))
    return found


def _in_item(file: BinaryIO, name: str, chunk: SavedChunk) -> Iterator[tuple[int, bytes]]:
    """Each is a torch file of its own."""
    file.seek(chunk.start)
    saved = BytesIO(file.read(min(chunk.length, _MAX_STRUCTURE_BYTES)))
    return ((chunk.start + at, new) for at, new in _in_zip(saved, name))


def _text(data: bytes, span: _Span) -> str:
    """Latin-1 gives each byte a character, so that the offsets are the same."""
    return data[slice(*span)].decode("latin-1")


def _in_text(data: bytes) -> Iterator[_Span]:
    return credentials_in(_text(data, (0, len(data))))


def _overwritten(data: bytes, spans: Iterator[_Span]) -> Patches:
    found = {start: overwritten(_text(data, (start, end))).encode() for start, end in sorted(spans)}
    return {start: new for start, new in found.items() if not data.startswith(new, start)}


def _in_pickles(data: bytes, name: str = "") -> Iterator[_Span]:
    """`name` is the key under which the whole is saved. Only opcodes are listed, so nothing in it runs."""
    # The pickle's own stack and memo.
    stack: list[_Value] = []
    marks: list[int] = []
    memo: dict[object, _Value] = {}
    for opcode, argument, position in _operations(data):
        kind, takes = opcode.name, opcode.stack_before
        if kind in _STRINGS:
            start = position + _STRINGS[kind]
            end = start + int.from_bytes(data[position + 1 : start], "little")
            stack.append((start, end))
            yield from ((start + first, start + last) for first, last in _in_text(data[start:end]))
        elif kind == "MARK":
            marks.append(len(stack))
        elif kind == "MEMOIZE" or kind.endswith("PUT"):
            memo[len(memo) if argument is None else argument] = stack[-1] if stack else []
        elif kind.endswith("GET"):
            stack.append(memo.get(argument, []))
        else:
            has_mark = pickletools.markobject in takes and marks
            base = marks.pop() - takes.index(pickletools.markobject) if has_mark else len(stack) - len(takes)
            items, stack[base:] = stack[base:], []
            for key, value in _named(data, kind, items, name):
                is_credential = is_stored_credential if isinstance(value, tuple) else is_one_of_keys
                yield from (each for each in _strings_in([value]) if is_credential(key, _text(data, each)))
            inner = items[::2] if kind.startswith("SETITEM") else items if _LISTS.match(kind) else []
            stack += [_strings_in(inner)] * len(opcode.stack_after)


def _strings_in(values: list[_Value]) -> list[_Span]:
    lists = ([each] if isinstance(each, tuple) else each for each in values)
    return list(islice(chain.from_iterable(lists), _MOST_NESTED))


def _named(data: bytes, kind: str, items: list[_Value], name: str) -> list[tuple[str, _Value]]:
    """The keys and values that an opcode puts in a dict, or the flags and values that it puts in a list."""
    if kind == "STOP":
        return [(name, each) for each in items]
    is_list = bool(_LISTS.match(kind))
    pairs = pairwise(items) if is_list else zip(items[1::2], items[2::2], strict=False)
    if not (is_list or kind.startswith("SETITEM")):
        return []
    named = ((_text(data, key), value) for key, value in pairs if value and isinstance(key, tuple))
    return [each for each in named if not is_list or _FLAG.fullmatch(each[0])]


def _operations(data: bytes) -> Iterator[tuple[pickletools.OpcodeInfo, object, int]]:
    """They end where the data is no pickle any more."""
    stream = BytesIO(data)
    with suppress(ValueError):
        for _ in range(_LEGACY_PICKLES):
            yield from ((each, argument, at or 0) for each, argument, at in pickletools.genops(stream))
            if not data.startswith(b"\x80", stream.tell()):
                return


def _in_zip(file: BinaryIO, name: str = "") -> Iterator[tuple[int, bytes]]:
    """torch and Stable-Baselines3 compress nothing, so their entries can be changed in place."""
    with (
        suppress(BadZipFile, NotImplementedError, OverflowError, ValueError, struct.error),
        ZipFile(file) as archive,
    ):
        for entry in archive.infolist():
            is_small = entry.filename == "data" or entry.filename.endswith((".pkl", ".json", ".yaml"))
            if is_small and not entry.compress_type and entry.file_size <= _MAX_STRUCTURE_BYTES:
                yield from _in_entry(file, entry, archive.start_dir, name)


def _in_entry(file: BinaryIO, entry: ZipInfo, directory: int, name: str) -> Iterator[tuple[int, bytes]]:
    file.seek(entry.header_offset + 26)
    file.seek(start := entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))))
    data = file.read(entry.file_size)
    patches = _overwritten(
        data, _in_pickles(data, name) if entry.filename.endswith(".pkl") else _in_text(data)
    )
    yield from ((start + at, new) for at, new in patches.items())
    # torch can be told to write no checksums.
    if not patches or zlib.crc32(data) != entry.CRC:
        return
    old = struct.pack("<II", entry.CRC, entry.file_size)
    new = struct.pack("<I", zlib.crc32(patched(data, 0, patches)))
    # The checksum stands in the entry's header or after its data, and again in the zip's directory.
    places = (entry.header_offset + 14, 4, old[:4]), (start + len(data), 8, old[:4]), (directory, -1, old)
    for place, count, mark in places:
        file.seek(place)
        yield from ((place + each.start(), new) for each in re.finditer(re.escape(mark), file.read(count)))
