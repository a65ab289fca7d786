"""Overwrites the credentials in a checkpoint's file as it is copied.

A loader needs the file, so the copy keeps its size, its syntax and its tensors.
"""

import pickletools
import re
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import BinaryIO
from zipfile import BadZipFile, ZipFile, ZipInfo

from ckptd.system.secrets import credentials_in, is_stored_credential

# By offset: the bytes that the copy has there.
Patches = Mapping[int, bytes]
_Span = tuple[int, int]

_MAX_TEXT_BYTES, _MAX_STRUCTURE_BYTES = 4 << 20, 64 << 20
# The opcodes of strings, with the bytes of the opcode and the length that come before the text.
_STRINGS = {"SHORT_BINUNICODE": 2, "BINUNICODE": 5}
# torch's older format has three small pickles before the one with the checkpoint.
_LEGACY_PICKLES = 4


def patches_for(file: BinaryIO) -> Patches:
    """Looks in small texts, pickles, the header of safetensors, and the pickles and texts of a zip."""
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


def patched(chunk: bytes, offset: int, patches: Patches) -> bytes:
    """`offset` is where the chunk begins in its file."""
    for at, new in patches.items():
        start, end = max(at, offset), min(at + len(new), offset + len(chunk))
        if start < end:
            chunk = chunk[: start - offset] + new[start - at : end - at] + chunk[end - offset :]
    return chunk


def _in_text(data: bytes) -> Iterator[_Span]:
    # Latin-1 gives each byte a character, so that the offsets are the same.
    return credentials_in(data.decode("latin-1"))


def _overwritten(data: bytes, spans: Iterator[_Span]) -> Patches:
    """A number stays a number."""
    found = {
        start: re.sub(rb"\S", b"1" if data[start:end].isdigit() else b"x", data[start:end])
        for start, end in sorted(spans)
    }
    return {start: new for start, new in found.items() if not data.startswith(new, start)}


def _in_pickles(data: bytes) -> Iterator[_Span]:
    """Only the opcodes are listed, so nothing in the pickle runs."""
    # The pickle's own stack and memo, with a string's span in its place, and None in that of all else.
    stack: list[_Span | None] = []
    marks: list[int] = []
    memo: dict[object, _Span | None] = {}
    for name, argument, position, takes, gives in _operations(data):
        if name in _STRINGS:
            start = position + _STRINGS[name]
            end = start + int.from_bytes(data[position + 1 : start], "little")
            stack.append((start, end))
            yield from ((start + first, start + last) for first, last in _in_text(data[start:end]))
        elif name == "MARK":
            marks.append(len(stack))
        elif name == "MEMOIZE" or name.endswith("PUT"):
            memo[len(memo) if argument is None else argument] = stack[-1] if stack else None
        elif name.endswith("GET"):
            stack.append(memo.get(argument))
        else:
            has_mark = pickletools.markobject in takes and marks
            base = marks.pop() - takes.index(pickletools.markobject) if has_mark else len(stack) - len(takes)
            items = stack[base + 1 :] if name.startswith("SETITEM") else []
            for key, value in zip(items[::2], items[1::2], strict=False):
                texts = [data[slice(*each)].decode("latin-1") for each in (key, value) if each]
                if key and value and is_stored_credential(*texts):
                    yield value
            stack[base:] = [None] * gives


def _operations(data: bytes) -> Iterator[tuple[str, object, int, list[pickletools.StackObject], int]]:
    """They end where the data is no pickle any more."""
    start = 0
    with suppress(ValueError):
        for _ in range(_LEGACY_PICKLES):
            for each, argument, position in pickletools.genops(data[start:]):
                yield each.name, argument, start + (position or 0), each.stack_before, len(each.stack_after)
            start += (position or 0) + 1
            if data[start : start + 1] != b"\x80":
                return


def _in_zip(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """torch and Stable-Baselines3 compress nothing, so their entries can be changed in place."""
    with suppress(BadZipFile, NotImplementedError), ZipFile(file) as archive:
        for entry in archive.infolist():
            is_small = entry.filename == "data" or entry.filename.endswith((".pkl", ".json", ".yaml"))
            if is_small and not entry.compress_type and entry.file_size <= _MAX_STRUCTURE_BYTES:
                yield from _in_entry(file, entry, archive.start_dir)


def _in_entry(file: BinaryIO, entry: ZipInfo, directory: int) -> Iterator[tuple[int, bytes]]:
    file.seek(entry.header_offset + 26)
    file.seek(start := entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))))
    data = file.read(entry.file_size)
    patches = _overwritten(data, _in_pickles(data) if entry.filename.endswith(".pkl") else _in_text(data))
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
