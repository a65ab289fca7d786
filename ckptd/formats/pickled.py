"""Torch modules and state dicts that `pickle.dump` wrote, as StyleGAN's snapshots are.

Each storage lies inside the pickle as a string of bytes, which is a whole torch file of the old kind. So the
pickle is first copied without its long strings, and only that outline is parsed.
"""

import os
import pickletools
import re
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ckptd.formats import pytorch
from ckptd.formats.common import limits
from ckptd.formats.common.dtypes import ITEM_SIZE
from ckptd.formats.common.files import BLOCK, Blob, InputFile, blocks, created, read_through, write_at
from ckptd.formats.common.inert import Global, InertObject, Persistent
from ckptd.formats.common.limits import CutShortError, LimitError
from ckptd.formats.common.unpickle import load_at
from ckptd.formats.protocol import Inspection, Probe
from ckptd.formats.pytorch.containers import Fill, is_legacy
from ckptd.formats.pytorch.source import TorchSource
from ckptd.formats.pytorch.views import Storage, storage_of
from ckptd.model.errors import DamagedError, UnsupportedError

NAME = "pickle"

_START = re.compile(rb"\x80[\2-\5]")
_LOADER = "_load_from_bytes"
# A storage's header is shorter than this, and a longer string is no key and no score.
_SHORT = 4096
_AS_TEXT = "pickle's protocol 2 stores its tensors as text; save it with a later protocol or with torch.save"
# By opcode: the size of its argument, or how many bytes give that size.
_FIXED = {ord(each.code): each.arg.n if each.arg else 0 for each in pickletools.opcodes}
_COUNTED = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_STOP, _GLOBAL, _TEXT = ord("."), ord("c"), (ord("X"), 0x8D)


class Inline:
    """A container, as in `pytorch.containers`, whose storages are parts of its pickle."""

    name = NAME
    missing = ""

    def __init__(self, file: InputFile) -> None:
        self._file = file
        self.protocol = file.read(1, 1)[0]
        self.storages: dict[str, Storage] = {}
        # Both by a storage's key, which is its number in the file. One that is stored as text has no offset.
        self._references: dict[str, Persistent] = {}
        self._offsets: dict[str, int] = {}
        self.tree, _ = load_at(self._outline(), 0, replace_call=self._replace_call)

    @property
    def is_text(self) -> bool:
        return len(self._offsets) < len(self.storages)

    def _outline(self) -> bytes:
        """The pickle with each storage's key in place of the storage, and other long strings emptied."""
        file, outline = self._file, bytearray()
        window, start, at = b"", 0, 0
        for _ in range(limits.MAX_PICKLE_OPCODES):
            if at + 2 * _SHORT > start + len(window) < file.size or at >= file.size:
                window, start = file.read(at, max(1, min(8 * _SHORT, file.size - at))), at
                limits.enforce(len(outline), limits.MAX_PICKLE_BYTES, "the size of its pickle")
            here = at - start
            code, size = window[here], _FIXED.get(window[here])
            if size is None:
                raise DamagedError("its pickle is damaged (an opcode is unknown)")
            stand_in = None
            if size in _COUNTED:
                body = here + 1 + _COUNTED[size]
                length = int.from_bytes(window[here + 1 : body], "little")
                if start + body + length > file.size:
                    raise CutShortError("its pickle is cut short")
                head = window[body : body + min(length, _SHORT)]
                stand_in = self._stand_in(head, start + body, length, is_text=code in _TEXT)
                size = _COUNTED[size] + length
            elif size < 0:
                lines = 2 if code == _GLOBAL else 1
                size = sum(len(each) + 1 for each in window[here + 1 : here + _SHORT].split(b"\n")[:lines])
            outline += stand_in or window[here : here + 1 + size]
            at += 1 + size
            if code == _STOP:
                return bytes(outline)
        raise LimitError("the number of opcodes in its pickle", limits.MAX_PICKLE_OPCODES)

    def _stand_in(self, head: bytes, offset: int, length: int, *, is_text: bool) -> bytes | None:
        """The opcode that takes the place of a string which starts with `head`, if it is not to be kept."""
        if is_text and head.startswith("\x80".encode()):
            head = head.decode(errors="ignore").encode("latin-1", "ignore")
        if not is_legacy(head):
            return None if length <= _SHORT else b"\x8c\0"
        references: list[Persistent] = []
        end = 0
        for _ in range(5):
            _, end = load_at(head, end, references)
        if len(references) != 1 or (found := storage_of(references[0])) is None:
            return b"C\0"
        limits.enforce(len(self.storages), limits.MAX_TENSORS, "the number of its tensors")
        key = str(len(self.storages))
        self.storages[key] = replace(found, key=key)
        kind, count = references[0].id[1], found.nbytes // ITEM_SIZE[found.dtype]
        self._references[key] = Persistent(("storage", kind, key, "cpu", count))
        if not is_text:
            # The number of elements, in eight bytes, comes before them.
            if end + 8 + found.nbytes != length:
                raise DamagedError("a storage does not have the size that the pickle gives")
            self._offsets[key] = offset + end + 8
        return b"\x8c%c%b" % (len(key), key.encode())

    def _replace_call(self, maker: Any, args: Any) -> Any:
        match maker, args:
            case Global(name=name), (str(key) | InertObject(args=(str(key), *_)),) if name == _LOADER:
                return self._references.get(key)
            # A class that pickles its own source is rebuilt by a function, from an argument with its state.
            case Global(), ({"state": {"_modules": _} as state},):
                return InertObject("call", maker, (), state)
        return None

    def locate(self, key: str) -> tuple[Blob, int, None]:
        return self._file, self._offsets[key], None

    def write(self, out: Path, pickle: bytes, keys: Collection[str], fill: Fill) -> None:
        """A copy of the file with other values. All else stays, so `pickle` and `keys` are not needed."""
        with created(out) as fd:
            at = 0
            gaps = [(offset, self.storages[key].nbytes) for key, offset in self._offsets.items()]
            for offset, size in (*gaps, (self._file.size, 0)):
                for block in blocks(self._file, at, offset - at):
                    write_at(fd, at, block)
                    at += len(block)
                at += size
            fill(fd, self._offsets, False)

    def verify(self, keys: Collection[str]) -> None:
        for key in keys:
            read_through(self._file, self._offsets[key], self.storages[key].nbytes)


def claims(probe: Probe) -> bool:
    """Only a pickle with a tensor near its start, so that pickles of data are never parsed."""
    if not _START.match(probe.head):
        return False
    with InputFile(probe.path, may_change=True) as file:
        return _LOADER.encode() in os.pread(file.fd, BLOCK, 0)


def inspect(path: Path, weights_key: Sequence[str]) -> Inspection:
    with InputFile(path, may_change=True) as file:
        container = Inline(file)
        found = pytorch.inspect_container(container, weights_key, has_values=not container.is_text)
    return replace(
        found,
        suffix=".pkl",
        weights_bytes=file.size,
        # An optimizer cannot be taken out of a file that has weights too.
        has_optimizer=found.has_optimizer and not found.has_weights,
        not_averaged=_AS_TEXT if container.is_text else found.not_averaged,
    )


def open_source(path: Path, weights_key: Sequence[str], stack: ExitStack) -> TorchSource:
    container = Inline(stack.enter_context(InputFile(path)))
    if container.is_text:
        raise UnsupportedError(_AS_TEXT)
    return TorchSource(container, weights_key)
