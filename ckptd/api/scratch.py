"""A hidden directory beside an output, from which a rename can put it in place."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ckptd.model.errors import CkptdError, explained
from ckptd.model.layout import STATE


@contextmanager
def scratch_beside(out: Path) -> Iterator[Path]:
    """Whatever is still in it afterwards is deleted."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f"{STATE}-") as scratch:
            yield Path(scratch)
    except OSError as error:
        raise CkptdError(f"{out} was not written: {explained(error)}") from error
