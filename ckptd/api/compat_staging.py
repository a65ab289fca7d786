"""Makes an average out of sight beside its destination, so that a rename can put it there."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ckptd.averaging import average
from ckptd.formats.protocol import Contents
from ckptd.model.errors import CkptdError
from ckptd.model.text import printable
from ckptd.store.sealing import seal


@contextmanager
def staged_average(
    inputs: Sequence[Path], directory: Path, contents: Contents, weights_key: Sequence[str]
) -> Iterator[Path]:
    """The average, whole and on the disk. Whatever the caller has not renamed is removed afterwards."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory, prefix=".ckptd-") as scratch:
            staged = Path(scratch, "average")
            average(inputs, staged, contents=contents, weights_key=weights_key)
            seal(staged, [path.stat() for path in inputs], staged.stat().st_gid)
            yield staged
    except OSError as error:
        raise CkptdError(f"cannot write the average in {printable(directory)}: {printable(error)}") from error
