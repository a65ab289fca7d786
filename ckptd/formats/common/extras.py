"""Whether the library that a format's tensors need is installed, found out without importing it."""

from importlib.util import find_spec

from ckptd.model.errors import UnsupportedError
from ckptd.model.text import install_hint

_NEEDS = {
    "tensorflow": ("tensorflow", "TensorFlow checkpoints"),
    "keras": ("h5py", "Keras files"),
    "orbax": ("tensorstore", "Orbax checkpoints"),
}


def missing(extra: str) -> str:
    """What to tell the user if the extra is not installed, and otherwise nothing."""
    module, subject = _NEEDS[extra]
    return "" if find_spec(module) else f"to average {subject}, {install_hint(extra)}"


def require(extra: str) -> None:
    if message := missing(extra):
        raise UnsupportedError(message)
