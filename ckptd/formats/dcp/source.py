"""A distributed checkpoint, open for averaging. The output is one file, for any number of ranks to load."""

import io
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from msgspec import structs

from ckptd.formats.dcp.chunks import ChunkFile, assemble, open_chunk
from ckptd.formats.dcp.metadata import METADATA, Metadata, SavedChunk, SavedItem
from ckptd.formats.files import InputFile, blocks
from ckptd.formats.inert import Global, InertObject
from ckptd.formats.protocol import Values
from ckptd.formats.ranks import has_rank_file
from ckptd.formats.repickle import dumps
from ckptd.formats.tensors import Shape, Tensor
from ckptd.model.run import Contents
from ckptd.system.libraries import load_torch

_DATA = "__0_0.distcp"
_PACKAGE = "torch.distributed.checkpoint"


class DistributedSource:
    def __init__(self, root: Path, metadata: Metadata, weights_key: Sequence[str], stack: ExitStack) -> None:
        self._root, self._metadata = root, metadata
        names = {chunk.file for item in metadata.items.values() for chunk in item.chunks}
        self._files = {name: stack.enter_context(InputFile(root / name)) for name in sorted(names)}
        self.tensors = {
            name: assemble(name, item, self._files)
            for name, item in metadata.weights(weights_key).items()
            if item.chunks
        }

    def write(self, out: Path, contents: Contents, values: Values) -> None:
        out.mkdir()
        written: dict[str, list[SavedChunk]] = {}
        with open(out / _DATA, "xb") as data:
            for name, item in self._metadata.items.items():
                if name in self.tensors:
                    start = data.tell()
                    length = data.write(_saved(self.tensors[name], values))
                    written[name] = [SavedChunk(_DATA, start, length, (0,) * len(item.shape), item.shape)]
                elif self._keeps(name, item, contents):
                    written[name] = []
                    for chunk in item.chunks:
                        written[name].append(structs.replace(chunk, file=_DATA, start=data.tell()))
                        data.writelines(blocks(self._files[chunk.file], chunk.start, chunk.length))
        (out / METADATA).write_bytes(dumps(self._described(written), protocol=4))
        if contents != "weights":
            # Other files, such as Lightning's `meta.pt` or a config, are copied.
            for path in self._root.iterdir():
                if path.is_file() and not has_rank_file([path.name], "dcp") and METADATA not in path.name:
                    shutil.copyfile(path, out / path.name)

    def split_name(self, name: str) -> tuple[str, str]:
        """The metadata records the keys that were joined into each name."""
        paths = self._metadata.tree.state.get("planner_data")
        match paths.get(name) if isinstance(paths, dict) else None:
            case (*_, str(own)) if name.endswith(own):
                return name.removesuffix(own).removesuffix("."), own
        return "", name

    def optimizer_tensors(self) -> dict[str, Tensor]:
        items = self._metadata.items.items()
        return {
            name: assemble(name, item, self._files)
            for name, item in items
            if name in self._metadata.optimizer and item.dtype and item.chunks
        }

    def verify(self, rest: bool) -> None:
        for name, item in self._metadata.items.items():
            tensor = self.tensors.get(name)
            if (tensor.crc is None and not rest) if tensor else rest:
                for chunk in item.chunks:
                    container = open_chunk(ChunkFile(self._files[chunk.file], chunk))
                    container.verify(container.storages)

    def _keeps(self, name: str, item: SavedItem, contents: Contents) -> bool:
        if name in self._metadata.trainer_state:
            return contents == "full"
        # A module's extra state and its empty tensors are part of its state dict.
        return contents != "weights" or name.endswith("._extra_state") or not item.chunks

    def _described(self, written: dict[str, list[SavedChunk]]) -> InertObject:
        """The input's metadata, for these chunks. It reuses the records, so it suits the same torch."""
        old = self._metadata.tree.state
        described, stored = {}, {}
        for name, chunks in written.items():
            entry = described[name] = old["state_dict_metadata"][name]
            is_tensor = self._metadata.items[name].dtype is not None
            if is_tensor:
                boxes = [
                    _new("metadata", "ChunkStorageMetadata", offsets=_size(c.offsets), sizes=_size(c.sizes))
                    for c in chunks
                ]
                described[name] = structs.replace(entry, state={**entry.state, "chunks": boxes})
            for chunk in chunks:
                offset = _size(chunk.offsets) if is_tensor else None
                stored[_new("metadata", "MetadataIndex", fqn=name, offset=offset, index=None)] = _new(
                    "filesystem", "_StorageInfo", relative_path=_DATA, offset=chunk.start, length=chunk.length
                )
        state = {**old, "state_dict_metadata": described, "storage_data": stored}
        if isinstance(paths := old.get("planner_data"), dict):
            left_out = self._metadata.items.keys() - written.keys()
            state["planner_data"] = {name: path for name, path in paths.items() if name not in left_out}
        tree: InertObject = structs.replace(self._metadata.tree, state=state)
        return tree


def _saved(tensor: Tensor, values: Values) -> memoryview:
    load_torch()
    import torch

    flat = torch.frombuffer(values.whole(tensor), dtype=getattr(torch, tensor.dtype))
    # It is saved to memory, since torch would turn a full disk's error into one of its own.
    buffer = io.BytesIO()
    torch.save(flat.reshape(tensor.shape), buffer)
    return buffer.getbuffer()


def _new(module: str, name: str, /, **state: Any) -> InertObject:
    return InertObject("new", Global(f"{_PACKAGE}.{module}", name), (), state)


def _size(shape: Shape) -> InertObject:
    return InertObject("call", Global("torch", "Size"), (shape,))
