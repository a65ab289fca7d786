"""Writes one tensor as a chunk, which is a torch file inside a larger file. It needs no torch."""

import zipfile
from typing import BinaryIO

from ckptd.formats.common.inert import Global, InertObject, Ordered, Persistent
from ckptd.formats.common.repickle import dumps
from ckptd.formats.common.tensors import Tensor, dense_strides
from ckptd.formats.protocol import Values


class _Stream:
    """A file that cannot tell its position, so that `zipfile` counts offsets from the chunk's start."""

    def __init__(self, file: BinaryIO) -> None:
        self.write, self.flush, self.close = file.write, file.flush, file.close


def write_chunk(file: BinaryIO, tensor: Tensor, values: Values) -> None:
    storage = Persistent(("storage", Global("torch.storage", "UntypedStorage"), "0", "cpu", tensor.nbytes))
    layout = (0, tensor.shape, dense_strides(tensor.shape))
    arguments = (storage, *layout, False, Ordered(), Global("torch", tensor.dtype))
    record = InertObject("call", Global("torch._utils", "_rebuild_tensor_v3"), arguments)
    with zipfile.ZipFile(_Stream(file), "w") as archive:
        for name, data in {"data.pkl": dumps(record), "byteorder": b"little", "version": b"3\n"}.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
        entry = zipfile.ZipInfo("archive/data/0")
        # Known in advance, the size tells `zipfile` whether the entry needs 64-bit fields.
        entry.file_size = tensor.nbytes
        with archive.open(entry, "w") as stored:
            for chunk in values.chunks(tensor):
                stored.write(chunk)
