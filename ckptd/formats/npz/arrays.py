"""The arrays in an npz archive, from their headers. Nothing is evaluated and nothing is unpickled."""

import math
import re
import struct

from msgspec import Struct

from ckptd.formats.common import limits, zips
from ckptd.formats.common.dtypes import ITEM_SIZE
from ckptd.formats.common.files import Blob, read_bytes
from ckptd.formats.common.limits import CutShortError
from ckptd.formats.common.tensors import Shape
from ckptd.model.errors import DamagedError

MAX_HEADER_LENGTH = 1 << 16

_MAGIC = b"\x93NUMPY"
_HEADER = re.compile(
    rb"\{\s*'descr':\s*'(?P<order>[<>|=])(?P<kind>[biufcV])(?P<size>\d{1,2})',"
    rb"\s*'fortran_order':\s*(?P<fortran>True|False),\s*'shape':\s*\((?P<shape>[\dL, ]{0,800})\)"
)
_KINDS = {b"i": "int", b"u": "uint", b"f": "float", b"c": "complex", b"V": "void"}
_SCALARS = {"int32": "<i", "int64": "<q", "float16": "<e", "float32": "<f", "float64": "<d"}


class Array(Struct, frozen=True, kw_only=True):
    entry: zips.ZipEntry
    blob: Blob
    # Where the member starts in `blob`, and where its values do.
    start: int
    offset: int
    # numpy's name. Empty for strings, records, pickled objects and members that are no arrays.
    dtype: str = ""
    shape: Shape = ()
    fortran: bool = False
    big_endian: bool = False

    @property
    def nbytes(self) -> int:
        return self.entry.size - (self.offset - self.start)

    @property
    def is_plain(self) -> bool:
        return self.dtype in ITEM_SIZE and not self.big_endian

    def number(self) -> float | None:
        if self.shape or not self.is_plain or self.dtype not in _SCALARS:
            return None
        return float(struct.unpack(_SCALARS[self.dtype], read_bytes(self.blob, self.offset, self.nbytes))[0])


def read_arrays(archive: zips.ZipReader) -> dict[str, Array]:
    """By the names of their members."""
    limits.enforce(len(archive.entries), limits.MAX_TENSORS, "the number of its tensors")
    return {name: _array(name, entry, *archive.locate(entry)) for name, entry in archive.entries.items()}


def _array(name: str, entry: zips.ZipEntry, blob: Blob, start: int) -> Array:
    limits.enforce(len(name), limits.MAX_NAME_LENGTH, "the length of a tensor's name")
    if not name.endswith(".npy"):
        return Array(entry=entry, blob=blob, start=start, offset=start)
    # An interrupted `savez` closes the member that it was writing, so the archive itself is valid.
    interrupted = CutShortError(f"the save was interrupted: {name!r} is cut short")
    if entry.size < 12:
        raise interrupted
    head = read_bytes(blob, start, 12)
    if not head.startswith(_MAGIC):
        raise DamagedError(f"{name!r} is not an array")
    before = 10 if head[6] == 1 else 12
    length = int.from_bytes(head[8:before], "little")
    limits.enforce(length, MAX_HEADER_LENGTH, f"the header of {name!r}")
    if before + length > entry.size:
        raise interrupted
    offset = start + before + length
    text = read_bytes(blob, start + before, length)
    match = _HEADER.match(text)
    if match is None:
        if not re.match(rb"\{\s*'descr':\s*(?:\[|'[<>|=][OSUMmV])", text):
            raise DamagedError(f"the header of {name!r} is damaged")
        return Array(entry=entry, blob=blob, start=start, offset=offset)
    shape = tuple(map(int, re.findall(rb"\d+", match["shape"])))
    limits.enforce(len(shape), limits.MAX_DIMENSIONS, "the number of a tensor's dimensions")
    size = int(match["size"])
    array = Array(
        entry=entry,
        blob=blob,
        start=start,
        offset=offset,
        dtype="bool" if match["kind"] + match["size"] == b"b1" else f"{_KINDS.get(match['kind'])}{8 * size}",
        shape=shape,
        fortran=match["fortran"] == b"True",
        big_endian=match["order"] == b">",
    )
    if array.nbytes < math.prod(shape) * size:
        raise interrupted
    if array.nbytes > math.prod(shape) * size:
        raise DamagedError(f"the shape of {name!r} does not fit its bytes")
    return array
