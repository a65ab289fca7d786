"""The zarr arrays of one tree, through tensorstore."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tensorstore

from ckptd.formats.common.dtypes import ITEM_SIZE
from ckptd.formats.common.files import is_file_name
from ckptd.formats.common.tensors import Tensor
from ckptd.formats.orbax.layout import Tree
from ckptd.model.errors import DamagedError, UnsupportedError
from ckptd.model.text import printable

# A chunk is compressed as a whole, and may be gigabytes. Of each input, this much stays decoded at a time.
_WINDOW_BYTES = 16 << 20
# A chunk is decoded at most this many times. The window grows beyond its size before that is passed.
_MAX_DECODINGS = 8
_THREADS = {"limit": 2}


@contextmanager
def reading(what: str) -> Iterator[None]:
    """tensorstore raises `ValueError` for all that goes wrong, with the system's error number, if any."""
    try:
        yield
    except ValueError as error:
        problem, _, details = str(error).partition(" [")
        number = details.partition("os_error_code='")[2].partition("'")[0]
        if number.isdigit() and not problem.startswith("NOT_FOUND"):
            raise OSError(int(number), printable(problem)[:300]) from None
        raise DamagedError(f"{what} is cut short or damaged ({printable(problem)[-200:]})") from None


def open_store(directory: Path, tree: Tree) -> Any:
    """The keys and values that hold a tree's arrays."""
    spec: dict[str, Any] = {"driver": "file", "path": f"{directory.absolute()}/"}
    if tree.use_ocdbt:
        spec = {"driver": "ocdbt", "base": spec, "cache_pool": "cache_pool#index"}
    # The store's index is kept in memory, and its arrays are not.
    resources = {"cache_pool#index": {"total_bytes_limit": 32 << 20}}
    context = tensorstore.Context(
        resources | {"data_copy_concurrency": _THREADS, "file_io_concurrency": _THREADS}
    )
    with reading("its store"):
        return tensorstore.KvStore.open(spec, context=context).result(), context


class Window:
    """The part of an array that was decoded last. The arrays of one save share it."""

    def __init__(self) -> None:
        self.held: tuple[object, int, memoryview] = (None, 0, memoryview(b""))


class ZarrTensor(Tensor, eq=False, kw_only=True):
    name: str
    array: Any
    window: Window

    @property
    def access(self) -> Literal["sequential"]:
        return "sequential"

    def read(self, start: int, into: memoryview) -> None:
        while into:
            owner, first, data = self.window.held
            if owner is not self.array or not first <= start < first + len(data):
                del data
                self.window.held = (None, 0, memoryview(b""))
                first, data = self._decode_around(start)
                self.window.held = (self.array, first, data)
            size = min(len(into), first + len(data) - start)
            into[:size] = data[start - first : start - first + size]
            into, start = into[size:], start + size

    def _decode_around(self, position: int) -> tuple[int, memoryview]:
        """Whole rows, and the byte at which they start."""
        part, first = self.array, 0
        if self.shape:
            row_bytes, chunk_rows = self.nbytes // self.shape[0], part.chunk_layout.read_chunk.shape[0]
            rows = max(_WINDOW_BYTES // row_bytes, math.ceil(chunk_rows / _MAX_DECODINGS))
            if rows > chunk_rows:
                rows -= rows % chunk_rows
            row = position // row_bytes // rows * rows
            part, first = part[row : min(row + rows, self.shape[0])], row * row_bytes
        with reading(f"the array {self.name!r}"):
            values = part.read(order="C").result()
        return first, values.reshape(-1).view(np.uint8).data


def open_array(store: Any, tree: Tree, stored_name: str, window: Window) -> ZarrTensor:
    if not all(map(is_file_name, stored_name.split("/"))) and not tree.use_ocdbt:
        raise DamagedError(f"it names the array {stored_name[:200]!r}, which is not inside it")
    values, context = store
    spec = {
        "driver": "zarr3" if tree.use_zarr3 else "zarr",
        # Otherwise what a lost rank had saved would read as zeros.
        "fill_missing_data_reads": not tree.store_array_data_equal_to_fill_value,
    }
    with reading(f"the array {stored_name[:200]!r}"):
        array = tensorstore.open(
            spec, kvstore=values / f"{stored_name}/", read=True, context=context
        ).result()
    if (dtype := array.dtype.name) not in ITEM_SIZE:
        raise UnsupportedError(
            f"the array {stored_name[:200]!r} has the type {dtype}, which ckptd cannot read"
        )
    return ZarrTensor(dtype=dtype, shape=tuple(array.shape), name=stored_name, array=array, window=window)
