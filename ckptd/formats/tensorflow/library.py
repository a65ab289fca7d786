"""TensorFlow itself, quiet and on the CPU. Importing this module takes seconds."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from errno import EDQUOT, EIO, ENOSPC
from pathlib import Path

from ckptd.model.errors import DamagedError
from ckptd.model.text import printable

__all__ = ["plain_name", "running", "tf"]

# A program that calls ckptd and uses TensorFlow keeps its own devices and logging.
_ours = "tensorflow" not in sys.modules
if _ours:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import tensorflow as tf  # type: ignore[import-untyped]  # noqa: E402

if _ours:
    tf.config.set_visible_devices([], "GPU")


@contextmanager
def running() -> Iterator[None]:
    """Run operations at once and on the CPU, and raise their errors as ckptd's."""
    try:
        with tf.__internal__.eager_context.eager_mode(), tf.device("CPU"):
            yield
    except (tf.errors.DataLossError, tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError) as error:
        raise DamagedError(f"TensorFlow cannot read it: {printable(error.message)}") from None
    except tf.errors.OpError as error:
        # TensorFlow keeps only the text of the system's error.
        code = next((code for code in (ENOSPC, EDQUOT) if os.strerror(code) in error.message), EIO)
        raise OSError(code, printable(error.message)) from None


@contextmanager
def plain_name(directory: Path) -> Iterator[str]:
    """Another path to a directory. TensorFlow would read a name such as `lr[0.1]` as a pattern."""
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}"
    finally:
        os.close(fd)
