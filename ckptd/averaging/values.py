"""Reads a tensor's bytes to learn simple facts about its values, without torch."""

import hashlib
from collections.abc import Collection, Iterator

from zlib_ng import zlib_ng

from ckptd.averaging import kernel
from ckptd.formats.common.dtypes import FLOATS, INFINITY_BITS, ITEM_SIZE
from ckptd.formats.common.tensors import Tensor
from ckptd.model.errors import DamagedError
from ckptd.model.health import NonFinite

_BLOCK = 1 << 18
_FIRST_BLOCK = 1 << 12
_PLACES_SAMPLED = 8
# These bytes are NaN in the types that have no infinity.
_NANS = {"float8_e4m3fn": b"\x7f\xff", "float8_e8m0fnu": b"\xff"}
_NANS |= {"float8_e4m3fnuz": b"\x80", "float8_e5m2fnuz": b"\x80"}
_WORST_FIRST: tuple[NonFinite, ...] = ("nan", "inf", "-inf")


def blocks_of(*tensors: Tensor) -> Iterator[tuple[bytearray, ...]]:
    """The same elements of each tensor, a block at a time. The first is short, as many callers stop there."""
    count = tensors[0].nbytes // ITEM_SIZE[tensors[0].dtype]
    start, step = 0, count if any(tensor.access == "whole" for tensor in tensors) else _FIRST_BLOCK
    while start < count:
        step = min(step, count - start)
        yield tuple(
            _read(each, start * ITEM_SIZE[each.dtype], step * ITEM_SIZE[each.dtype]) for each in tensors
        )
        start, step = start + step, _BLOCK // 2


def _read(tensor: Tensor, start: int, size: int) -> bytearray:
    data = bytearray(size)
    tensor.read(start, memoryview(data))
    return data


def is_zero(tensor: Tensor) -> bool:
    return all(block == bytes(len(block)) for (block,) in blocks_of(tensor))


def are_equal(first: Tensor, second: Tensor) -> bool:
    if (first.dtype, first.shape, first.encoding) != (second.dtype, second.shape, second.encoding):
        return False
    return all(ours == theirs for ours, theirs in blocks_of(first.arranged(()), second.arranged(())))


def digest_of(tensor: Tensor) -> str:
    total = hashlib.blake2b(ascii((tensor.dtype, tensor.shape, tensor.encoding)).encode(), digest_size=10)
    for (block,) in blocks_of(tensor.arranged(())):
        total.update(block)
    return total.hexdigest()


def scan(data: memoryview, dtype: str) -> tuple[NonFinite | None, int]:
    """Of these real floats: the worst that is not finite, and how many are 0 or -0."""
    if dtype in kernel.TYPES and (compiled := kernel.chosen()):
        return compiled.scan(dtype, data)
    import numpy as np

    bits = np.frombuffer(data, f"<u{ITEM_SIZE[dtype]}")
    # Doubling drops the sign.
    return _worst(data, dtype), len(bits) - int(np.count_nonzero(bits + bits))


def worst_value(name: str, tensor: Tensor, share: float | None = None) -> NonFinite | None:
    """The worst value that is not finite. Raises `DamagedError` if all is read and the checksum fails.

    With a `share`, only that much of the tensor is read, and numpy is not imported for sound values.
    """
    is_whole = share is None or share * tensor.nbytes + _FIRST_BLOCK >= tensor.nbytes
    dtype = FLOATS.get(tensor.dtype)
    compiled = kernel.chosen() if dtype in kernel.TYPES else None
    crc = 0
    found = set()
    for block in (block for (block,) in blocks_of(tensor)) if is_whole else _samples(tensor, share or 0):
        if tensor.crc is not None:
            crc = zlib_ng.crc32(block, crc)
        if dtype and compiled:
            found.add(compiled.scan(dtype, block)[0])
        elif dtype and (share is None or _has_top_exponent(block, dtype)):
            found.add(_worst(block, dtype))
    if is_whole and tensor.crc not in (None, crc):
        raise mismatch(name)
    return worst_of(found)


def mismatch(name: str) -> DamagedError:
    return DamagedError(f"the checksum of the tensor {name!r} does not match")


def worst_of(found: Collection[NonFinite | None]) -> NonFinite | None:
    return next((kind for kind in _WORST_FIRST if kind in found), None)


def _samples(tensor: Tensor, share: float) -> Iterator[bytearray]:
    """Evenly spread blocks from the first byte to the last, or only the start where seeking is slow."""
    if tensor.access == "whole":
        return
    item = ITEM_SIZE[tensor.dtype]
    wanted = int(share * tensor.nbytes) + _FIRST_BLOCK
    count = max(_PLACES_SAMPLED, wanted // _BLOCK)
    size = wanted // count // item
    last = tensor.nbytes // item - size if tensor.access == "random" else size * (count - 1)
    for place in range(count):
        yield _read(tensor, place * last // (count - 1) * item, size * item)


def _has_top_exponent(block: bytearray, dtype: str) -> bool:
    """Whether the most significant byte of some value is one that infinity or NaN could have."""
    if dtype in _NANS:
        return True
    size = ITEM_SIZE[dtype]
    tops = block[size - 1 :: size]
    return any(
        top in tops or top | 0x80 in tops for top in range(INFINITY_BITS[dtype] >> 8 * (size - 1), 0x80)
    )


def _worst(block: bytearray | memoryview, dtype: str) -> NonFinite | None:
    """As signed integers the positive floats are in order, and as unsigned ones the negative come last."""
    if dtype in _NANS:
        return "nan" if any(byte in bytes(block) for byte in _NANS[dtype]) else None
    import numpy as np

    size, infinity = ITEM_SIZE[dtype], INFINITY_BITS[dtype]
    positive = int(np.frombuffer(block, f"<i{size}").max())
    negative = int(np.frombuffer(block, f"<u{size}").max()) - (1 << (8 * size - 1))
    if max(positive, negative) > infinity:
        return "nan"
    return "inf" if positive == infinity else "-inf" if negative == infinity else None
