"""A checkpoint, open for averaging. TensorFlow checks and writes it; plain values are streamed from disk."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ckptd.formats.files import InputFile
from ckptd.formats.protocol import Values
from ckptd.formats.tensorflow.bundle import OUTPUT_PREFIX, STATE_FILE, Bundle, state_text
from ckptd.formats.tensorflow.library import plain_name, running, tf
from ckptd.formats.tensors import LoadedTensor, StoredTensor, Tensor
from ckptd.model.run import Contents

# TensorFlow saves only what is in memory, so variables go out in batches, each to a data file of its own.
_BATCH_BYTES = 64 << 20


class BundleSource:
    def __init__(self, bundle: Bundle, weights_key: Sequence[str], stack: ExitStack) -> None:
        self._bundle = bundle
        self._prefix = f"{stack.enter_context(plain_name(bundle.prefix.parent))}/{bundle.prefix.name}"
        files: dict[int, InputFile] = {}
        self.tensors: dict[str, Tensor] = {}
        for name, entry in bundle.weights(weights_key).items():
            dtype, shape = entry.dtype or "", entry.shape
            # TensorFlow compares a variable's checksum whenever it reads it, and only then.
            _restore(self._prefix, name, entry.code)
            if entry.sliced:
                load = partial(_array, self._prefix, name, entry.code)
                self.tensors[name] = LoadedTensor(dtype=dtype, shape=shape, load=load)
                continue
            if entry.shard not in files:
                files[entry.shard] = stack.enter_context(InputFile(bundle.data_path(entry.shard)))
            self.tensors[name] = StoredTensor(
                dtype=dtype, shape=shape, blob=files[entry.shard], offset=entry.offset
            )

    def write(self, out: Path, contents: Contents, values: Values) -> None:
        # A Saver or a Checkpoint that was made beside an optimizer fails without its slots, so they stay.
        left_out = self._bundle.optimizer - self.tensors.keys() if contents == "weights" else set()
        out.mkdir()
        with plain_name(out) as directory:
            parts: list[str] = []
            for names in self._batches([name for name in self._bundle.variables if name not in left_out]):
                parts.append(f"{directory}/part{len(parts)}")
                self._save(parts[-1], names, values)
            with running():
                tf.raw_ops.MergeV2Checkpoints(
                    checkpoint_prefixes=parts,
                    destination_prefix=f"{directory}/{OUTPUT_PREFIX}",
                    delete_old_dirs=False,
                )
        graph = Path(f"{self._bundle.prefix}.meta")
        if graph.is_file():
            shutil.copyfile(graph, out / f"{OUTPUT_PREFIX}.meta")
        (out / STATE_FILE).write_text(state_text(OUTPUT_PREFIX))

    def verify(self, full: bool) -> None:
        """The weights were checked when it was opened."""
        for name, entry in self._bundle.variables.items():
            if full and name not in self.tensors:
                _restore(self._prefix, name, entry.code)

    def _batches(self, names: list[str]) -> Iterator[list[str]]:
        start = size = 0
        for end, name in enumerate(names):
            nbytes = self._bundle.variables[name].nbytes
            if size and size + nbytes > _BATCH_BYTES:
                yield names[start:end]
                start, size = end, 0
            size += nbytes
        yield names[start:]

    def _save(self, prefix: str, names: list[str], values: Values) -> None:
        tensors = [self._value(name, values) for name in names]
        with running():
            tf.raw_ops.SaveV2(
                prefix=prefix, tensor_names=names, shape_and_slices=[""] * len(names), tensors=tensors
            )

    def _value(self, name: str, values: Values) -> Any:
        entry = self._bundle.variables[name]
        if name not in self.tensors:
            return _restore(self._prefix, name, entry.code)
        array = np.frombuffer(values.whole(self.tensors[name]), tf.as_dtype(entry.code).as_numpy_dtype)
        with running():
            return tf.constant(array.reshape(entry.shape))


def _restore(prefix: str, name: str, code: int) -> Any:
    with running(reads=True):
        return tf.raw_ops.RestoreV2(
            prefix=prefix, tensor_names=[name], shape_and_slices=[""], dtypes=[tf.as_dtype(code)]
        )[0]


def _array(prefix: str, name: str, code: int) -> Any:
    return np.asarray(_restore(prefix, name, code))
