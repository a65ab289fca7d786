"""`ckptd trash`: list, restore and empty, beside a running daemon too."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ckptd.api.pinning import located
from ckptd.api.runs import PathLike, runs_with_state
from ckptd.model.errors import CkptdError, UsageError, explained
from ckptd.model.layout import STATE
from ckptd.model.stored import TrashEntry
from ckptd.store import journal, locks, trash
from ckptd.store.directory import Directory


class Trashed(NamedTuple):
    run: Path
    entry: TrashEntry

    @property
    def path(self) -> Path:
        return self.run / self.entry.path


def _entries(run: Path, *, recover: bool) -> list[Trashed]:
    with Directory.open(run) as directory:
        if recover and trash.needs_recovery(directory):
            with locks.editing(directory):
                trash.recover(directory)
        return [Trashed(run, entry) for entry in trash.entries(directory)]


def find(where: PathLike, *, recover: bool = False) -> list[Trashed]:
    """Oldest first. `where` is a run, a root, or one checkpoint's old path."""
    path = Path(os.path.realpath(where)) if os.path.isdir(where) else located(where)
    above = [each for each in path.parents if (each / STATE).is_dir() and not (each / STATE).is_symlink()]
    found = [
        each
        for run in (*above, *runs_with_state(path))
        for each in _entries(run, recover=recover)
        if any(
            (run / name).is_relative_to(path)
            for name in (each.entry.name, each.entry.path, *each.entry.members)
        )
    ]
    if not found and not path.is_dir():
        for run in above:
            with Directory.open(run) as directory:
                lines = [line for line in journal.entries(directory) if run / line.name == path]
            if lines and lines[-1].event == "purge":
                raise CkptdError(f"{where} has left the trash for good ({'; '.join(lines[-1].reasons)})")
        raise UsageError(f"{where} is not in the trash: `ckptd trash list DIRECTORY` shows what is")
    return found


def restore(where: PathLike) -> Iterator[tuple[Trashed, str]]:
    """Yields each entry, with what went wrong if it is not back. One that fails stops no other."""
    # Newest first: a checkpoint comes back before the optimizer state that it lost earlier.
    for each in reversed(find(where, recover=True)):
        try:
            with Directory.open(each.run) as directory, locks.editing(directory):
                trash.restore(directory, each.entry)
            yield each, ""
        except (OSError, CkptdError) as error:
            yield each, explained(error)


def empty(where: PathLike) -> list[Trashed]:
    found = find(where, recover=True)
    for each in found:
        with Directory.open(each.run) as directory, locks.editing(directory):
            trash.purge(directory, each.entry, "the trash was emptied")
    return found
