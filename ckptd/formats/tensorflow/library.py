"""TensorFlow itself, quiet and on the CPU. Importing this module takes seconds."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from errno import EDQUOT, EFBIG, EIO, ENOSPC
from typing import Any

import numpy as np

from ckptd.model.errors import DamagedError
from ckptd.model.text import printable

__all__ = ["constant", "merge", "restore", "save", "tf"]

_OPERATION = re.compile(r"\{\{.*?\}\} | \[Op:.*")

# A program that calls ckptd and uses TensorFlow keeps its own devices and logging.
_ours = "tensorflow" not in sys.modules
if _ours:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import tensorflow as tf  # type: ignore[import-untyped]  # noqa: E402

if _ours:
    tf.config.set_visible_devices([], "GPU")


@contextmanager
def running(*, reads: bool = False) -> Iterator[None]:
    """Run operations at once and on the CPU. Only one that `reads` an input can find damage."""
    damage = (tf.errors.DataLossError, tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError)
    try:
        with tf.__internal__.eager_context.eager_mode(), tf.device("CPU"):
            yield
    except tf.errors.OpError as error:
        message = printable(_OPERATION.sub("", error.message))
        if reads and isinstance(error, damage):
            raise DamagedError(f"TensorFlow cannot read it: {message}") from None
        # TensorFlow keeps only the text of the system's error.
        code = next((code for code in (ENOSPC, EDQUOT, EFBIG) if os.strerror(code) in message), EIO)
        raise OSError(code, message) from None


def restore(prefix: str, name: str, code: int) -> Any:
    """Read a variable. TensorFlow compares its checksum now, and at no other time."""
    with running(reads=True):
        return tf.raw_ops.RestoreV2(
            prefix=prefix, tensor_names=[name], shape_and_slices=[""], dtypes=[tf.as_dtype(code)]
        )[0]


def constant(data: bytearray, code: int, shape: tuple[int, ...]) -> Any:
    with running():
        return tf.constant(np.frombuffer(data, tf.as_dtype(code).as_numpy_dtype).reshape(shape))


def save(prefix: str, names: list[str], tensors: list[Any]) -> None:
    with running():
        tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=names, shape_and_slices=[""] * len(names), tensors=tensors
        )


def merge(parts: list[str], prefix: str) -> None:
    with running():
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=parts, destination_prefix=prefix, delete_old_dirs=False
        )
