"""Puts a tensor together from the chunks that the ranks saved."""

from collections.abc import Mapping

from ckptd.formats import limits, zips
from ckptd.formats.checked import CheckedStorage
from ckptd.formats.dcp.metadata import SavedChunk, SavedItem
from ckptd.formats.files import Blob, InputFile
from ckptd.formats.logical import tiled
from ckptd.formats.pytorch.containers import Container, open_container
from ckptd.formats.pytorch.views import TensorView, is_tensor, views_of
from ckptd.formats.tensors import StoredTensor, Tensor
from ckptd.model.errors import DamagedError


class ChunkFile(InputFile):
    """One chunk as a file of its own. It reads through the rank's file, so it is never closed."""

    def __init__(self, file: InputFile, chunk: SavedChunk) -> None:
        self.path, self.size = file.path, chunk.length
        self._file, self._start = file, chunk.start

    def read_into(self, offset: int, into: memoryview) -> None:
        self._file.read_into(self._start + offset, into)


def open_chunk(file: ChunkFile) -> Container:
    container = open_container(file)
    if container.missing:
        raise DamagedError(f"one of its chunks is damaged ({container.missing})")
    return container


class ChunkReader:
    """Finds the chunks' bytes. Those of one type and shape have the same pickle, which is read only once."""

    def __init__(self, files: Mapping[str, InputFile]) -> None:
        self._files = files
        # For each pickle: the tensor, and the name and the size of its storage's entry in the zip.
        self._known: dict[bytes, tuple[TensorView, str, int]] = {}

    def assemble(self, name: str, item: SavedItem, checked: list[CheckedStorage]) -> Tensor:
        """Adds to `checked` the storages whose checksums the tensor's reader will not compare."""
        tiles = []
        for chunk in item.chunks:
            file = self._files[chunk.file]
            view, size, (blob, offset, crc) = self._locate(ChunkFile(file, chunk))
            if (view.dtype, view.shape, view.encoding) != (item.dtype, chunk.sizes, ""):
                raise DamagedError(f"a chunk of {name!r} is not what the metadata describes")
            if isinstance(blob, ChunkFile):
                blob, offset = file, chunk.start + offset
            if crc is not None and (len(item.chunks) > 1 or view.order != () or item.nbytes != size):
                checked.append(CheckedStorage(file.path, blob, offset, size, crc))
                blob, offset, crc = checked[-1], 0, None
            part = StoredTensor(
                dtype=view.dtype,
                shape=view.shape,
                crc=crc,
                blob=blob,
                offset=offset + view.start,
                strides=None if view.order == () else view.strides,
            )
            tiles.append((chunk.offsets, part))
        return tiled(name, item.shape, tiles)

    def _locate(self, file: ChunkFile) -> tuple[TensorView, int, tuple[Blob, int, int | None]]:
        """A chunk's tensor, the size of its storage, and that storage's place and checksum."""
        try:
            archive = zips.ZipReader(file)
            pickle = archive.read("archive/data.pkl", limits.MAX_PICKLE_BYTES)
        except (DamagedError, KeyError):
            pickle = b""
        if pickle in self._known:
            view, name, size = self._known[pickle]
            if (entry := archive.entries.get(name)) and entry.size == size:
                return view, size, (*archive.locate(entry), entry.crc or None)
        container = open_chunk(file)
        views = list(views_of(container.tree).values()) if is_tensor(container.tree) else []
        if len(views) != 1 or views[0].fixed:
            raise DamagedError("one of its chunks is not a plain tensor")
        view, size = views[0], container.storages[views[0].key].nbytes
        if pickle:
            self._known[pickle] = view, f"archive/data/{view.key}", size
        return view, size, container.locate(view.key)
