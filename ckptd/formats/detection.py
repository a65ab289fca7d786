"""Finds which of several formats a path has, and turns that format's errors into a state."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path

from ckptd.formats.common.files import InputFile
from ckptd.formats.common.limits import CutShortError
from ckptd.formats.protocol import Format, Inspection, Probe
from ckptd.model.errors import DamagedError, UnsupportedError
from ckptd.model.run import State
from ckptd.model.text import printable


def detect(path: Path, formats: Sequence[Format]) -> Format | None:
    """The first format that claims a file or a directory. None claims an empty file, a FIFO or a device."""
    # A TensorFlow checkpoint goes by the prefix of its files.
    if not os.path.lexists(path) and os.path.isfile(f"{path}.index"):
        path = Path(f"{path}.index")
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        probe = Probe(path, entries=frozenset(os.listdir(path)))
    elif stat.S_ISREG(mode):
        with InputFile(path, may_change=True) as file:
            probe = Probe(path, os.pread(file.fd, 512, 0))
    else:
        return None
    return next((known for known in formats if known.claims(probe)), None)


def inspect_among(
    path: Path, formats: Sequence[Format], weights_key: Sequence[str] = ()
) -> Inspection | None:
    known = None
    try:
        known = detect(path, formats)
        return known.inspect(path, weights_key) if known else None
    except OSError:
        raise
    except (DamagedError, UnsupportedError) as error:
        state = State.INCOMPLETE if isinstance(error, CutShortError) else State.UNREADABLE
        problem = printable(error)
    except Exception as error:
        # Other people's parsers raise what they like, and one odd file must not end a scan.
        state = State.UNREADABLE
        problem = f"reading it failed unexpectedly ({type(error).__name__}: {printable(error)[:200]})"
    return Inspection(format=known.NAME if known else "unknown", state=state, problem=problem)
