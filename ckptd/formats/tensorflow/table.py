"""The two encodings inside a checkpoint's `.index`: LevelDB's sorted table, and protocol buffers."""

from collections.abc import Iterator

from ckptd.formats.common import limits
from ckptd.formats.common.files import InputFile
from ckptd.formats.common.limits import CutShortError
from ckptd.model.errors import DamagedError, UnsupportedError

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
# A block is followed by a byte that names its compression, and by a checksum.
_TRAILER_BYTES = 5
_FIXED_BYTES = {1: 8, 5: 4}


def damaged(detail: str) -> DamagedError:
    return DamagedError(f"its index is damaged ({detail})")


def rows(file: InputFile) -> Iterator[tuple[bytes, bytes]]:
    """Each key with its value, in order. The footer is written last, so a table that has one is whole."""
    limits.enforce(file.size, limits.MAX_HEADER_BYTES, "the size of its index")
    data = file.read(0, file.size)
    if len(data) < _FOOTER_BYTES or not data.endswith(_MAGIC):
        raise CutShortError("its index is cut short")
    footer = data[-_FOOTER_BYTES:]
    _, _, at = _handle(footer, 0)
    offset, size, _ = _handle(footer, at)
    end = count = 0
    for _, handle in _block(data, offset, size):
        start, length, _ = _handle(handle, 0)
        # Blocks that overlap could make a small file take any time to read.
        if start < end:
            raise damaged("its blocks overlap")
        end = start + length
        for row in _block(data, start, length):
            count += 1
            limits.enforce(count, limits.MAX_TENSORS, "the number of its tensors")
            yield row


def fields(message: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Each field of a protocol buffer: its number, its value if an integer, and its value if not."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        wire = tag & 7
        if wire == 0:
            value, at = _varint(message, at)
            yield tag >> 3, value, b""
            continue
        size, at = _varint(message, at) if wire == 2 else (_FIXED_BYTES.get(wire, len(message)), at)
        if at + size > len(message):
            raise damaged("a field runs past its entry")
        yield tag >> 3, 0, message[at : at + size]
        at += size


def _block(data: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    if size < 4 or offset + size + _TRAILER_BYTES > len(data):
        raise damaged("a block lies outside it")
    if data[offset + size]:
        raise UnsupportedError("its index is compressed; load and save it with TensorFlow 1.1 or later")
    restarts = int.from_bytes(data[offset + size - 4 : offset + size], "little")
    end = offset + size - 4 * (restarts + 1)
    if end < offset:
        raise damaged("a block is too small for its contents")
    at, key = offset, b""
    while at < end:
        shared, own, at = _handle(data, at)
        length, at = _varint(data, at)
        if shared > len(key) or at + own + length > end:
            raise damaged("an entry runs past its block")
        limits.enforce(shared + own, limits.MAX_NAME_LENGTH, "the length of a tensor's name")
        key = key[:shared] + data[at : at + own]
        at += own + length
        yield key, data[at - length : at]


def _handle(data: bytes, at: int) -> tuple[int, int, int]:
    """Two numbers, and where they end."""
    first, at = _varint(data, at)
    second, at = _varint(data, at)
    return first, second, at


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise damaged("a number does not end")
