"""The numbered series that `capture` makes of a file that the trainer overwrites."""

import re
from pathlib import PurePosixPath

from ckptd.model.layout import CAPTURED
from ckptd.model.run import Checkpoint
from ckptd.model.stored import Captured
from ckptd.store.directory import Directory


def add(run: Directory, staged: str, original: Checkpoint, last: Captured | None) -> Captured:
    """Move a staged copy into the series. A copy keeps the original's modification time."""
    name = PurePosixPath(original.name)
    directory = f"{CAPTURED}/{name.name}"
    form = re.compile(rf"{re.escape(name.stem)}-(\d+){re.escape(name.suffix)}")
    number = last.number if last else 0
    for file in run.files(directory):
        if match := form.fullmatch(PurePosixPath(file.path).name):
            number = max(number, int(match[1]))
            # A crash came between this copy and the record of it.
            if (file.size, file.mtime_ns) == (original.files[0].size, original.files[0].mtime_ns):
                return Captured(original.stamp, number)
    run.move(staged, run, f"{directory}/{name.stem}-{number + 1}{name.suffix}")
    return Captured(original.stamp, number + 1)
