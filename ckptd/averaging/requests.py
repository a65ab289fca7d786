"""What a caller asks of one pass over the inputs, and what the pass finds out on the way."""

import os
from collections.abc import Iterable, Sequence

from msgspec import Struct

from ckptd.averaging.checksums import Checksummed
from ckptd.averaging.kernel import Formula
from ckptd.formats.common.dtypes import FLOATS
from ckptd.formats.common.files import InputFile, write_at
from ckptd.formats.common.tensors import Tensor
from ckptd.model.errors import DamagedError
from ckptd.model.health import NonFinite
from ckptd.system import page_cache

# An uncached output is sent to the disk in steps of the first size, and waited for in steps of the second.
_SENT_EVERY, _SYNCED_EVERY = 4 << 20, 32 << 20


class ChecksumError(DamagedError):
    """It carries the tensor, so that a caller who knows the inputs can name it and its file."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__("the checksum of a tensor does not match")
        self.tensor = tensor


class Reading(Checksummed, eq=False, kw_only=True, gc=False):
    """One read of a tensor from start to end."""

    tensor: Tensor
    # Its real type, or bytes if it is not a float.
    dtype: str
    # Where its bytes lie, if they lie in a file just as they are read.
    file: InputFile | None
    offset: int
    # Whether to find out the next two.
    scans: bool = False
    worst: NonFinite | None = None
    # Some part of it has zeros enough for it to be pruned.
    is_sparse: bool = False


def reading_of(tensor: Tensor) -> Reading:
    file, offset = tensor.location()
    dtype = FLOATS.get(tensor.dtype, "uint8")
    return Reading(tensor=tensor, dtype=dtype, file=file, offset=offset, keeps_crc=tensor.crc is not None)


class OutputFile:
    """With `uncached`, a large file does not stay in the page cache, where it would push out other data."""

    def __init__(self, fd: int, uncached: bool) -> None:
        self._fd, self._uncached = fd, uncached
        # Threads may miscount this, which only moves the next step.
        self._written = 0

    def write(self, offset: int, data: memoryview) -> None:
        write_at(self._fd, offset, data)
        before = self._written
        self._written = after = before + len(data)
        if self._uncached and before // _SENT_EVERY != after // _SENT_EVERY:
            if before // _SYNCED_EVERY != after // _SYNCED_EVERY:
                os.fdatasync(self._fd)
            page_cache.drop(self._fd)

    def finish(self) -> None:
        if self._uncached and self._written >= _SENT_EVERY:
            os.fdatasync(self._fd)
            page_cache.drop(self._fd)


class Output(Checksummed, eq=False, kw_only=True, gc=False):
    """A tensor to make: the mean of a request's readings or, with no formula, a copy of its one reading."""

    target: Tensor
    formula: Formula | None = None
    file: OutputFile | None = None
    offset: int = 0
    # The mean may hold a value that is not finite.
    is_non_finite: bool = False
    # The mean is beyond the range of the type that the output was asked to have.
    is_too_large: bool = False


class Request(Struct, gc=False):
    """Tensors of as many numbers each, and what to make of them. A health check asks for no output."""

    tensors: Sequence[Tensor]
    # One for each tensor. A pass may put in its place another request's reading of the same bytes.
    readings: list[Reading]
    output: Output | None = None


def compare_checksums(requests: Iterable[Request]) -> None:
    for request in requests:
        for tensor, reading in zip(request.tensors, request.readings, strict=True):
            if tensor.crc != reading.crc and tensor.crc is not None:
                raise ChecksumError(tensor)
