"""What each run has lost: the scores of its removed checkpoints, and the bytes that they took."""

import threading
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from ckptd.api.history import Removal, removals_in
from ckptd.model.errors import CkptdError
from ckptd.model.run import Run
from ckptd.store.files.run_directory import RunDirectory
from ckptd.store.homes import existing_home


class Past(NamedTuple):
    removals: tuple[Removal, ...] = ()

    def freed(self, run: Run) -> int:
        """The trash counts as freed, as it does in a plan."""
        # Where slimming swapped a file, the whole of it went, and a smaller one came that is no saving.
        swapped = {each.path for each in self.removals if each.slim and each.path in each.members}
        went = sum(each.size for each in self.removals if each.slim or each.path not in swapped)
        came = sum(each.size for each in run.checkpoints if swapped and run.locate(each.name) in swapped)
        return max(0, went - came)


class Pasts:
    """Reads journals on a thread of its own, since a mount may hang. Only the main thread calls it."""

    def __init__(self) -> None:
        self.reads = 0
        self._known: dict[Path, Past] = {}
        self._asked: dict[Path, object] = {}
        self._wanted: SimpleQueue[Path] = SimpleQueue()
        threading.Thread(target=self._read, name="journals", daemon=True).start()

    def of(self, run: Path, version: object) -> Past:
        """What is known so far. A new `version` has the journal read again."""
        if self._asked.get(run) != version:
            self._asked[run] = version
            self._wanted.put(run)
        return self._known.get(run, Past())

    def _read(self) -> None:
        while run := self._wanted.get():
            with suppress(OSError, CkptdError), RunDirectory(run, existing_home(run) or run) as directory:
                self._known[run] = Past(
                    tuple(each for each in removals_in(directory) if each.state != "restored")
                )
                self.reads += 1
