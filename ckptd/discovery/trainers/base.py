"""What a trainer's module may say. Each method has an answer for a trainer with no such convention."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ckptd.formats import Inspection
from ckptd.formats.common.inert import mapping_of
from ckptd.model.errors import DamagedError
from ckptd.model.metric import Metric
from ckptd.model.run import Checkpoint, File, Series, State
from ckptd.model.vocabulary import without_numbers
from ckptd.scores.clues import Clues, Logs
from ckptd.system.disk import GONE, find_file, read_record

T = TypeVar("T")
# A checkpoint's name, and why it must stay.
Need = tuple[str, str]

MAX_POINTER_BYTES = 16 << 20


class InspectedSave(Struct, frozen=True):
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


class TopList(Struct, frozen=True, array_like=True, gc=False):
    """The saves that a trainer counts as its best, and that its own rotation would keep."""

    count: int
    # The trainer would drop one of them to add another.
    is_full: bool
    paths: tuple[str, ...]


class Notes(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What one save tells of itself. Cached with its inspection."""

    # Its row in the logs, the scores that it stores, and their direction. `Clues` describes these.
    row: dict[str, int] = {}
    own_scores: dict[str, float] | None = None
    maximized: dict[str, str] = {}
    monitor: str = ""
    scores_final: bool = False
    # A score in its name is that of an earlier save.
    stale_name: bool = False
    # The paths that it records as the best so far.
    best: tuple[str, ...] = ()
    # By the callback that keeps it: the list of the best so far.
    top: dict[str, TopList] = {}
    # It holds what the trainer writes last.
    has_last_file: bool = False
    # Where its name has no step: its one counter by unit, and a word for a kind that is a series of its own.
    progress: dict[str, int] = {}
    kind: str = ""


class ParsedFiles:
    """A trainer's own files beside its checkpoints, parsed once for each version of them."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self._parsed: dict[tuple[str, object], tuple[File, Any]] = {}

    def read(self, path: str, parse: Callable[[Path], T]) -> tuple[T | None, int] | None:
        """The contents, None if they are damaged, and the time in nanoseconds. None for no such file."""
        file = find_file(self._run, path)
        if file is None:
            return None
        # A file inside each save is asked for only while that save is the newest.
        key = (without_numbers(path) if path.count("/") > 1 else path, parse)
        if key not in self._parsed or self._parsed[key][0] != file:
            try:
                self._parsed[key] = (file, parse(self._run / path))
            except GONE:
                return None
            except DamagedError:
                return None, file.mtime_ns
        return self._parsed[key][1], file.mtime_ns


def read_text(path: Path) -> str:
    return read_record(path, MAX_POINTER_BYTES).decode(errors="surrogateescape").strip()


def entries_at(tree: object, *keys: str) -> dict[Any, Any]:
    """The mapping under nested keys of a torch file's object, or an empty one."""
    for key in keys:
        tree = (mapping_of(tree) or {}).get(key)
    return mapping_of(tree) or {}


def best_of(scores: dict[str, dict[str, float]], metric: Metric, count: int) -> list[str]:
    """The names that a trainer's own sort may put first.

    That includes ties, since a log's scores are rounded, and scores that are not finite, which sort anywhere.
    """
    values = {name: each[metric.name] for name, each in scores.items() if metric.name in each}
    best = sorted(metric.badness(value) for value in values.values() if math.isfinite(value))[:count]
    return [
        name
        for name, value in values.items()
        if not math.isfinite(value) or (best and metric.badness(value) <= best[-1])
    ]


class RunView(Struct, frozen=True):
    """The part of a run that one trainer wrote."""

    run: Path
    # The run's directories, each empty or with a slash at its end.
    places: Sequence[str]
    records: ParsedFiles
    # The step, the time in nanoseconds and the notes of each save, by name.
    saves: dict[str, tuple[int, int, Notes]]
    # Empty while completeness is being judged.
    series: Sequence[Series] = ()

    def over(self, series: Sequence[Series]) -> "RunView":
        return replace(self, series=[each for each in series if each.checkpoints[0].name in self.saves])

    def live_in(self, place: str) -> list[Checkpoint]:
        live = (checkpoint for each in self.series if not each.superseded for checkpoint in each.checkpoints)
        return [each for each in live if each.name.rpartition("/")[0] == place.rstrip("/")]

    def named(self, paths: Iterable[str], reason: str) -> list[Need]:
        """The saves that recorded paths may mean. The run may have moved since, so only their ends count."""
        bases = {path.rstrip("/").rpartition("/")[2] for path in paths}
        return [(name, reason) for name in self.saves if name.rpartition("/")[2] in bases]

    def live_notes(self) -> Iterator[list[Notes]]:
        """For each live series, the notes of its complete saves, the newest last."""
        for series in self.series:
            complete = [each.name for each in series.checkpoints if each.state is State.COMPLETE]
            if complete and not series.superseded:
                yield [self.saves[name][2] for name in complete]

    def recorded_best(self, reason: str) -> list[Need]:
        """What the newest complete checkpoint of each series calls the best. Older records are outdated."""
        return self.named((path for notes in self.live_notes() for path in notes[-1].best), reason)


class Trainer:
    # As the manual spells it.
    name: str
    # How to turn off its own removal of old checkpoints.
    rotation_setting = ""
    # Its rotation goes on if a save is gone. False also for a saver that users call from their own loops.
    tolerates_missing = False
    # Its files that list the saves which it has not removed. They are no pointers to all of those.
    indexes: tuple[str, ...] = ()
    not_averaged = ""

    def stepless_key(self, name: str) -> str:
        """The key of the series, if this is how it names a save's directory without a step."""
        return ""

    def marks(self, name: str, entries: Collection[str]) -> bool:
        """Whether a numbered directory with these entries is one of its saves."""
        return False

    def wrote(self, save: InspectedSave) -> bool:
        return self.marks(save.name, save.entries)

    def notes(self, save: InspectedSave) -> Notes:
        """Raises `DamagedError` if the save is unfinished by the trainer's own rule."""
        return Notes()

    def unfinished(self, view: RunView) -> dict[str, str]:
        """The saves that only the rest of the run shows to be unfinished, each with the reason."""
        return {}

    def correct_clues(self, view: RunView, clues: dict[str, Clues]) -> None:
        """Add what only the rest of the run tells about scores."""

    def logs(self, view: RunView) -> Logs:
        return Logs()

    def allows_hidden_entry(self, newest: Path) -> bool:
        """Whether it is known not to mind a hidden entry beside this save."""
        return False

    def has_ended(self, view: RunView) -> bool:
        """Whether its own record shows that it trained to the end. A job that only stopped may resume."""
        return False

    def needed(self, view: RunView) -> Iterable[Need]:
        """The saves that the trainer will open later. The checkpoints have their scores by now."""
        return ()
