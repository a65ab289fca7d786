"""Makes an average out of sight beside its destination, so that a rename can put it there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ckptd.api.scratch import scratch_beside
from ckptd.averaging import average
from ckptd.model.run import Contents
from ckptd.store.access import finalise


@contextmanager
def staged_average(
    inputs: Sequence[Path], out: Path, contents: Contents, weights_key: Sequence[str]
) -> Iterator[Path]:
    """The average, whole and on the disk. Whatever the caller has not renamed is removed afterwards."""
    with scratch_beside(out) as scratch:
        staged = scratch / "average"
        average(inputs, staged, contents=contents, weights_key=weights_key)
        finalise(staged, [path.stat() for path in inputs], staged.stat().st_gid)
        yield staged
