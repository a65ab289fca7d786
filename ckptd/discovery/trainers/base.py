"""What a trainer's module may say. Each method has an answer for a trainer with no such convention."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ckptd.discovery.disk import GONE, find_file, read_record
from ckptd.discovery.scores.clues import Clues, Logs
from ckptd.formats import Inspection
from ckptd.formats.inert import mapping_of
from ckptd.model.errors import DamagedError
from ckptd.model.run import Checkpoint, File, Series, State

T = TypeVar("T")
# A checkpoint's name, and why it must stay.
Need = tuple[str, str]

MAX_POINTER_BYTES = 16 << 20


class Look(Struct, frozen=True):
    """One save, as it is first read."""

    path: Path
    name: str
    inspection: Inspection
    # The names directly inside it, if it is a directory.
    entries: Collection[str] = ()

    def has_keys(self, *keys: str) -> bool:
        return all(key in self.inspection.keys for key in keys)

    def counter(self, key: str) -> int | None:
        value = self.inspection.fields.get(key)
        return int(value) if value is not None and abs(value) < 2**62 else None


class Notes(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What one save tells of itself. Cached with its inspection."""

    # These two are as in `Clues`.
    row: dict[str, int] = {}
    own_scores: dict[str, float] | None = None
    scores_final: bool = False
    stale_name: bool = False
    # The paths that it records as the best so far.
    best: tuple[str, ...] = ()
    # It holds what the trainer writes last.
    sealed: bool = False


class Records:
    """A trainer's own files beside its checkpoints, parsed once for each version of them."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._parsed: dict[str, tuple[File, Any]] = {}

    def read(self, path: str, parse: Callable[[Path], T]) -> tuple[T | None, int] | None:
        """The contents, None if they are damaged, and the time in nanoseconds. None for no such file."""
        file = find_file(self._run, path)
        if file is None:
            return None
        if path not in self._parsed or self._parsed[path][0] != file:
            try:
                self._parsed[path] = (file, parse(self._run / path))
            except GONE:
                return None
            except DamagedError:
                return None, file.mtime_ns
        return self._parsed[path][1], file.mtime_ns


def read_text(path: Path) -> str:
    return read_record(path, MAX_POINTER_BYTES).decode(errors="surrogateescape").strip()


def entries_at(tree: object, *keys: str) -> dict[Any, Any]:
    """The mapping under nested keys of a torch file's object, or an empty one."""
    for key in keys:
        tree = (mapping_of(tree) or {}).get(key)
    return mapping_of(tree) or {}


class View(Struct, frozen=True):
    """The part of a run that one trainer wrote."""

    run: Path
    # The run's directories, each empty or with a slash at its end.
    places: Sequence[str]
    records: Records
    # The step, the time in nanoseconds and the notes of each save, by name.
    saves: dict[str, tuple[int, int, Notes]]
    # Empty while completeness is being judged.
    series: Sequence[Series] = ()

    def over(self, series: Sequence[Series]) -> "View":
        return replace(self, series=[each for each in series if each.checkpoints[0].name in self.saves])

    def live(self) -> list[Checkpoint]:
        return [checkpoint for each in self.series if not each.superseded for checkpoint in each.checkpoints]

    def named(self, path: str) -> Iterator[str]:
        """The saves that a recorded path may mean. The run may have moved since, so only its end counts."""
        base = path.rstrip("/").rpartition("/")[2]
        return (name for name in self.saves if name.rpartition("/")[2] == base)

    def recorded_best(self, reason: str) -> list[Need]:
        """What the newest complete checkpoint of each series calls the best. Older pointers are outdated."""
        complete = [
            [checkpoint for checkpoint in each.checkpoints if checkpoint.state is State.COMPLETE]
            for each in self.series
            if not each.superseded
        ]
        paths = {path for each in complete if each for path in self.saves[each[-1].name][2].best}
        return [(name, reason) for path in paths for name in self.named(path)]


class Trainer:
    # As the manual spells it.
    name: str
    # How to turn off its own removal of old checkpoints.
    rotation_setting = ""
    not_averaged = ""

    def marks(self, name: str, entries: Collection[str]) -> bool:
        """Whether a numbered directory with these entries is one of its saves."""
        return False

    def wrote(self, look: Look) -> bool:
        return self.marks(look.name, look.entries)

    def notes(self, look: Look) -> Notes:
        """Raises `DamagedError` if the save is unfinished by the trainer's own rule."""
        return Notes()

    def unfinished(self, view: View) -> dict[str, str]:
        """The saves that only the rest of the run shows to be unfinished, each with the reason."""
        return {}

    def correct_clues(self, view: View, clues: dict[str, Clues]) -> None:
        """Add what only the rest of the run tells about scores."""

    def logs(self, view: View) -> Logs:
        return Logs()

    def needed(self, view: View) -> Iterable[Need]:
        """What it cannot go on without. The checkpoints have their scores by now."""
        return ()
