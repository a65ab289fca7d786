"""A torch file, open for averaging. The output keeps each storage's layout, so ties and views survive."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from zlib_ng import zlib_ng

from ckptd.formats import limits
from ckptd.formats.dtypes import ITEM_SIZE
from ckptd.formats.files import BLOCK, Blob
from ckptd.formats.inert import Persistent
from ckptd.formats.limits import LimitError
from ckptd.formats.protocol import Values
from ckptd.formats.pytorch.containers import Container
from ckptd.formats.pytorch.index import TensorIndex
from ckptd.formats.pytorch.views import TensorView, storage_of
from ckptd.formats.repickle import dumps
from ckptd.formats.tensors import StoredTensor, Tensor, TensorKind
from ckptd.model.run import Contents


def weights_bytes(container: Container, index: TensorIndex) -> int:
    """The size of the storages that the weights lie in."""
    return _limit_repeats(
        container, {view for found in index.weights + index.extras for view in found.views.values()}
    )


def _limit_repeats(container: Container, views: Collection[TensorView]) -> int:
    """The size of the views' storages, which they may repeat only so often."""
    size = sum(container.storages[key].nbytes for key in {view.key for view in views})
    if sum(view.count * ITEM_SIZE[view.dtype] for view in views) > limits.MAX_VIEW_FACTOR * max(size, BLOCK):
        raise LimitError("the number of times that its tensors repeat their storage", limits.MAX_VIEW_FACTOR)
    return size


class TorchSource:
    def __init__(self, container: Container, weights_key: Sequence[str]) -> None:
        self._container = container
        self._index = index = TensorIndex(container.tree, weights_key)
        weights_bytes(container, index)
        self._places: dict[str, tuple[Blob, int, int | None]] = {}
        # The tensors in each storage.
        self._views: dict[str, dict[TensorView, StoredTensor]] = {}
        # These storages are each one tensor, whose reader compares the checksum.
        self._checked: set[str] = set()
        self.tensors: dict[str, Tensor] = {}
        for group in (index.weights, index.extras):
            for found in group:
                for suffix, view in found.views.items():
                    name = found.name + suffix
                    if name in self.tensors:  # as with the keys 1 and "1"
                        name += f" #{len(self.tensors)}"
                    self.tensors[name] = self._tensor(view, "weight" if group is index.weights else "extra")

    def _tensor(self, view: TensorView, kind: TensorKind) -> StoredTensor:
        views = self._views.setdefault(view.key, {})
        if view not in views:
            views[view] = self._stored(view, kind)
        return views[view]

    def _stored(self, view: TensorView, kind: TensorKind) -> StoredTensor:
        blob, offset, crc = self._locate(view.key)
        if crc is not None and self._covers(view):
            self._checked.add(view.key)
        return StoredTensor(
            dtype=view.dtype,
            shape=view.shape,
            kind="fixed" if view.fixed else kind,
            crc=crc if self._covers(view) else None,
            order=view.order or (),
            encoding=view.encoding,
            blob=blob,
            offset=offset + view.start,
            strides=view.strides if view.order is None else None,
        )

    def _locate(self, key: str) -> tuple[Blob, int, int | None]:
        if key not in self._places:
            self._places[key] = self._container.locate(key)
        return self._places[key]

    def _covers(self, view: TensorView) -> bool:
        return view.order is not None and view.end - view.start == self._container.storages[view.key].nbytes

    def write(self, out: Path, contents: Contents, values: Values) -> None:
        keys: dict[str, None] = {}

        def refer(reference: Persistent) -> Any:
            if (storage := storage_of(reference)) is None:
                return reference.id
            keys[storage.key] = None
            # An average has never been on a GPU, and loads without one.
            return (*reference.id[:3], "cpu", *reference.id[4:])

        tree = self._index.bare() if contents == "weights" else self._container.tree
        omit = self._index.training if contents == "model" else ()
        pickle = dumps(tree, self._container.protocol, omit, refer)
        self._container.write(
            out, pickle, keys, lambda fd, offsets, crcs: self._fill(fd, offsets, crcs, values)
        )

    def _fill(self, fd: int, offsets: Mapping[str, int], checksums: bool, values: Values) -> dict[str, int]:
        whole: dict[str, Tensor] = {}
        for key in offsets:
            views = self._views.get(key)
            if not views:
                whole[key] = self._raw(key)
            elif self._covers(view := next(iter(views))):
                whole[key] = views[view]
        places = [(tensor, offsets[key]) for key, tensor in whole.items()]
        crcs = dict(zip(whole, values.place(fd, places, checksums=checksums), strict=checksums))
        for key, offset in offsets.items():
            if key not in whole:
                self._fill_shared(fd, key, offset, values)
                if checksums:
                    crcs[key] = _crc_of_written(fd, offset, self._container.storages[key].nbytes)
        return crcs

    def _fill_shared(self, fd: int, key: str, offset: int, values: Values) -> None:
        """A storage that several views share, or that one does not fill. Weights are written last."""
        from ckptd.formats.strided import Strided

        views = self._views[key]
        apart: dict[TensorView, StoredTensor] = {}
        reach = 0
        for view in sorted(views, key=lambda view: (view.start, -view.end)):
            if view.order is not None and view.start >= reach and views[view].kind != "extra":
                apart[view], reach = views[view], view.end
        if sum(view.end - view.start for view in apart) < self._container.storages[key].nbytes:
            values.place(fd, [(self._raw(key), offset)])
        for view, tensor in reversed(views.items()):
            if view not in apart:
                dimensions = [
                    (view.shape[axis], view.strides[axis]) for axis in view.order or range(len(view.shape))
                ]
                target = Strided(offset + view.start, dimensions, ITEM_SIZE[view.dtype])
                done = 0
                for chunk in values.chunks(tensor):
                    target.scatter(fd, done, chunk)
                    done += len(chunk)
        values.place(fd, [(tensor, offset + view.start) for view, tensor in apart.items()])

    def _raw(self, key: str) -> StoredTensor:
        blob, offset, crc = self._locate(key)
        size = self._container.storages[key].nbytes
        return StoredTensor(dtype="uint8", shape=(size,), crc=crc, blob=blob, offset=offset)

    def split_name(self, name: str) -> tuple[str, str]:
        model, _, own = name.rpartition("/")
        return model, own

    def optimizer_tensors(self) -> dict[str, Tensor]:
        views = self._index.optimizer_views()
        _limit_repeats(self._container, views.values())
        return {name: self._stored(view, "weight") for name, view in views.items()}

    def verify(self, rest: bool) -> None:
        if rest:
            keys = [
                key for key in self._container.storages if key not in self._views and key not in self._checked
            ]
        else:
            keys = [key for key in self._views if self._places[key][2] and key not in self._checked]
        self._container.verify(keys)


def _crc_of_written(fd: int, offset: int, size: int) -> int:
    crc = 0
    for done in range(0, size, BLOCK):
        crc = zlib_ng.crc32(os.pread(fd, min(BLOCK, size - done), offset + done), crc)
    return crc
