"""Pins that another run holds for the same files, since `join` was set or dropped after they were made."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ckptd.model.errors import CkptdError
from ckptd.model.run import Checkpoint, Run
from ckptd.store import homes, pins
from ckptd.store.files.run_directory import RunDirectory

# A joined run lies this far above a part such as `version_0/checkpoints`.
_LEVELS = 2


def _pinned_in(other: Path) -> Iterator[Path]:
    with suppress(OSError, CkptdError):
        if home := homes.existing_home(other):
            with RunDirectory(other, home) as directory:
                yield from (other / name for name in pins.read(directory).pins)


def with_joined_pins(run: Run, *, is_joined: bool) -> Run:
    names = (each.name for each in run.checkpoints) if is_joined else ()
    parts = {run.path / name.rpartition("/")[0] for name in names if "/" in name}
    others = (*parts, *run.path.parents[:_LEVELS]) if run.series else ()
    pinned = {
        str(path.relative_to(run.path)): f"pinned in the run {other}"
        for other in others
        for path in _pinned_in(other)
        if path.is_relative_to(run.path)
    }
    if not pinned:
        return run

    def marked(each: Checkpoint) -> Checkpoint:
        return replace(each, needed=(*each.needed, pinned[each.name])) if each.name in pinned else each

    series = (replace(each, checkpoints=tuple(map(marked, each.checkpoints))) for each in run.series)
    return replace(run, series=tuple(series))
