"""Checkpoint formats, each behind the protocol in `protocol`. The format comes from the contents."""

import os
import stat
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from ckptd.formats.files import InputFile
from ckptd.formats.limits import CutShortError
from ckptd.formats.protocol import Format, Inspection, Probe, Source
from ckptd.model.errors import DamagedError, UnsupportedError
from ckptd.model.run import State
from ckptd.model.text import printable

__all__ = ["Inspection", "format_of", "inspect", "open_source", "read_tree"]


def format_of(path: Path) -> Format | None:
    """The format that claims a file or a directory. An empty file has none, nor has a FIFO or a device."""
    # Formats that are made of other formats' files import this module.
    from ckptd.formats.registry import FORMATS

    # A TensorFlow checkpoint goes by the prefix of its files.
    if not os.path.lexists(path) and os.path.isfile(f"{path}.index"):
        path = Path(f"{path}.index")
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        probe = Probe(path, entries=frozenset(os.listdir(path)))
    elif stat.S_ISREG(mode):
        with InputFile(path, may_change=True) as file:
            probe = Probe(path, file.size, os.pread(file.fd, 512, 0))
    else:
        return None
    return next((known for known in FORMATS if known.claims(probe)), None)


def inspect(path: Path, weights_key: Sequence[str] = ()) -> Inspection | None:
    """What the structure of a checkpoint tells, or None for no known format. Raises only `OSError`."""
    name = "unknown"
    try:
        known = format_of(path)
        if known is None:
            return None
        name = known.NAME
        return known.inspect(path, weights_key)
    except OSError:
        raise
    except CutShortError as error:
        return Inspection(format=name, state=State.INCOMPLETE, problem=printable(error))
    except (DamagedError, UnsupportedError) as error:
        return Inspection(format=name, state=State.UNREADABLE, problem=printable(error))
    except Exception as error:
        # Other people's parsers raise what they like, and one odd file must not end a scan.
        problem = f"reading it failed unexpectedly ({type(error).__name__}: {printable(error)[:200]})"
        return Inspection(format=name, state=State.UNREADABLE, problem=problem)


def open_source(path: Path, weights_key: Sequence[str], stack: ExitStack) -> Source:
    """Open a checkpoint's tensors. Its files stay open until `stack` closes."""
    known = format_of(path)
    if known is None:
        raise UnsupportedError("it is not a checkpoint in any format that ckptd knows")
    return known.open_source(path, weights_key, stack)


def read_tree(path: Path) -> object:
    """The object in a torch file, as plain values and the records of `inert`. May raise `DamagedError`."""
    from ckptd.formats.pytorch import open_container

    with InputFile(path) as file:
        return open_container(file).tree
