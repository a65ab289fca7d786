"""Where a `ckptd compat` command may write. Like its script, it leaves no manifest to know its output by."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ckptd import formats
from ckptd.api.average.scratch import files_of, scratch_beside
from ckptd.api.saves import numbered_at
from ckptd.averaging import average
from ckptd.model.errors import CkptdWarning, UsageError
from ckptd.model.run import Contents
from ckptd.model.vocabulary import is_alias, is_average
from ckptd.store.averages.outputs import Occupant
from ckptd.store.files import access
from ckptd.store.files.directory import Directory


@contextmanager
def staged_average(
    inputs: Sequence[Path], out: Path, contents: Contents, weights_key: Sequence[str]
) -> Iterator[tuple[Path, Directory]]:
    """The average under the output's name, whole and on the disk, and the directory to publish it in."""
    with scratch_beside(out) as scratch, Directory.open(out.parent) as place:
        staged = scratch / out.name
        if warning := average(inputs, staged, named=True, contents=contents, weights_key=weights_key).warning:
            warnings.warn(warning, CkptdWarning, stacklevel=1)
        files = (file for path in inputs for file in files_of(Path(os.path.realpath(path))))
        access.finalise(staged, access.guards(files, out.parent.resolve()), staged.stat().st_gid)
        yield staged, place


def is_earlier_average(out: Path, inputs: Sequence[Path], found: Occupant) -> bool:
    """Raises unless the file at `out` is an average, which recipes expect to have replaced."""
    real = Path(os.path.realpath(out))
    if not real.exists() or found in (Occupant.FROM_WATCH, Occupant.FROM_COMMAND):
        return True
    if found is Occupant.PINNED:
        raise UsageError(f"{out} is a pinned average: name another output")
    if any(map(real.samefile, inputs)) or numbered_at(real, None):
        raise UsageError(f"{out} is a checkpoint, and is never replaced: name another output")
    if is_average(out.name) or not real.stat().st_size:
        return True
    inspection = formats.inspect(real) if real.is_file() else None
    # A trainer's own model.acc.best holds bare weights too. An average's name says how many went into it.
    is_trainers = is_alias(out.name) and not re.search(r"\d", out.name)
    if inspection is None or not inspection.has_weights or inspection.has_optimizer or is_trainers:
        raise UsageError(f"{out} is not an earlier average, and is never replaced: name another output")
    return True
