"""Reads a checkpoint's weights, to see that they are finite and that their checksums hold."""

import errno
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from zlib_ng import zlib_ng

from ckptd import formats
from ckptd.formats.dtypes import FLOATS, INFINITY_BITS, ITEM_SIZE
from ckptd.formats.limits import ChangedError
from ckptd.formats.names import plain_names
from ckptd.formats.tensors import Tensor
from ckptd.model.errors import DamagedError, UnsupportedError
from ckptd.model.health import Health, NonFinite
from ckptd.model.text import printable

_BLOCK = 1 << 19
# The bytes that are NaN in the types that have no infinity.
_NANS = {"float8_e4m3fn": b"\x7f\xff", "float8_e8m0fnu": b"\xff"}
_NANS |= {"float8_e4m3fnuz": b"\x80", "float8_e5m2fnuz": b"\x80"}
_WORST_FIRST: tuple[NonFinite, ...] = ("nan", "inf", "-inf")


def check(
    path: Path, *, full: bool = False, weights_key: Sequence[str] = (), others: Sequence[Path] = ()
) -> Health:
    """Read the weights and, with `full`, the optimizer's bytes and the companion files in `others`.

    Damage and a missing extra are results. `OSError` means unknown, as for a file that changes meanwhile.
    """
    prefix = ""
    try:
        count, non_finite = _read(path, weights_key, full)
        for other in _known(others) if full else ():
            prefix = f"{other.name}: "
            _read(other, (), full)
    except ChangedError as error:
        raise OSError(errno.EAGAIN, str(error)) from error
    except DamagedError as error:
        return Health(full=full, damage=printable(f"{prefix}{error}"))
    except UnsupportedError as error:
        if not prefix:
            return Health(full=full, unread=printable(error))
        return Health(full=full, tensors=count, non_finite=non_finite, unread=printable(f"{prefix}{error}"))
    return Health(full=full, tensors=count, non_finite=non_finite)


def _known(paths: Sequence[Path]) -> list[Path]:
    """Those of a known format. The rest, such as JSON files, have nothing to check them by."""
    known = []
    for path in paths:
        if formats.format_of(path):
            known.append(path)
        elif path.is_dir() and not path.is_symlink():
            known += _known(sorted(path.iterdir()))
    return known


def _read(path: Path, weights_key: Sequence[str], full: bool) -> tuple[int, dict[str, NonFinite]]:
    """How many floating-point weights there are, and the worst value in each that is not finite."""
    count = 0
    non_finite = {}
    buffer = memoryview(bytearray(_BLOCK))
    with ExitStack() as stack:
        source = formats.open_source(path, weights_key, stack)
        seen = set()
        for name, plain in plain_names(source.tensors).items():
            tensor = source.tensors[name]
            if tensor not in seen:
                seen.add(tensor)
                counts = tensor.dtype in FLOATS and tensor.kind == "weight"
                count += counts
                if worst := _scan(name, tensor, buffer, counts):
                    non_finite[plain] = worst
        source.verify(full)
    return count, non_finite


def _scan(name: str, tensor: Tensor, buffer: memoryview, look_at_values: bool) -> NonFinite | None:
    size = tensor.nbytes
    if tensor.access == "whole" and size > len(buffer):
        buffer = memoryview(bytearray(size))
    crc = 0
    found = set()
    for start in range(0, size, len(buffer)):
        block = buffer[: size - start]
        tensor.read(start, block)
        if tensor.crc is not None:
            crc = zlib_ng.crc32(block, crc)
        if look_at_values:
            found.add(_worst(block, FLOATS[tensor.dtype]))
    if tensor.crc is not None and crc != tensor.crc:
        raise DamagedError(f"the checksum of the tensor {name!r} does not match")
    return next((kind for kind in _WORST_FIRST if kind in found), None)


def _worst(block: memoryview, dtype: str) -> NonFinite | None:
    """As signed integers the positive floats are in order, and as unsigned ones the negative come last."""
    import numpy as np

    if dtype in _NANS:
        data = block.tobytes()
        return "nan" if any(byte in data for byte in _NANS[dtype]) else None
    size, infinity = ITEM_SIZE[dtype], INFINITY_BITS[dtype]
    positive = int(np.frombuffer(block, f"<i{size}").max())
    negative = int(np.frombuffer(block, f"<u{size}").max()) - (1 << (8 * size - 1))
    if max(positive, negative) > infinity:
        return "nan"
    return "inf" if positive == infinity else "-inf" if negative == infinity else None
