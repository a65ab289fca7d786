"""Logs in places that serve many runs, such as a tracker's store, and which of them are this run's."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import Struct

from ckptd.logs.row import number
from ckptd.logs.trackers import mlflow
from ckptd.logs.trackers.tensorboard import EVENT_FILE
from ckptd.model.errors import DamagedError
from ckptd.model.vocabulary import CHECKPOINTS
from ckptd.scores.clues import COPY_SECONDS
from ckptd.scores.log import Log
from ckptd.scores.log_files import DATABASE, LogFinder
from ckptd.system.disk import cached_by_directory, list_directory, read_record

# Of a store with more runs than this, those that ended nearest to the newest save are read.
MAX_CANDIDATES = 16
_MAX_LISTED, _MAX_METRIC_FILES, _MAX_PARAMETERS = 2000, 12, 200
_MAX_ENTRIES = 200
_DATED = re.compile(r"\d{4}-?\d\d-?\d\d")


class SharedLog(Struct, frozen=True):
    """One run of a tracker, or one directory of logs whose name does not say that it is this run's."""

    logs: tuple[Path, ...]
    # What `file` in `[[watch.metrics]]` has to be to name them, and where a change shows.
    pattern: Path
    directory: Path
    # It is further up than the logs are looked for, so only naming the run makes it the run's.
    is_far: bool = False
    # The files that hold its settings, where the logs do not.
    settings: tuple[Path, ...] = ()


class SharedLogs:
    def __init__(self, run: Path, finder: LogFinder) -> None:
        self._run, self._finder = run, finder
        self._databases: dict[Path, tuple[int, dict[str, tuple[float, float]]]] = {}
        self.candidates: list[SharedLog] = []
        # The directories in which a new candidate may appear.
        self.stores: list[Path] = []
        self._is_sole = False

    def find(
        self, looked_in: Collection[Path], wanted: Collection[str], span: tuple[float, float], *, far: bool
    ) -> None:
        """`span` holds the times of the oldest and the newest save. `far`: look further up too."""
        run, self.stores = self._run, []
        near = [run, run.parent] if CHECKPOINTS.fullmatch(run.name) else [run]
        found = [each for top in near for each in self._directories(top, looked_in)]
        # A store may also be in a directory of logs, as `logs/wandb`.
        inner = [each for each in looked_in if each.parent in near]
        for top in dict.fromkeys([*near, *inner, *(run.parents[:3] if far else ())]):
            if self._finder.may_read(top):
                found += self._tracked(top, wanted, is_far=top not in near and top not in inner)
        self._is_sole = len(found) == 1
        recent = [
            (abs(ended - span[1]), each)
            for ended, each in found
            if ended >= span[0] - COPY_SECONDS or self._is_sole
        ]
        self.candidates = [each for _, each in sorted(recent, key=lambda pair: pair[0])[:MAX_CANDIDATES]]

    def _directories(self, top: Path, looked_in: Collection[Path]) -> Iterator[tuple[float, SharedLog]]:
        """Directories that are named by a date, and those of any name that hold event files."""
        listing = partial(self._finder.listing, most=_MAX_ENTRIES)
        for name in self._finder.listing(top).directories[-_MAX_LISTED:]:
            directory = top / name
            # A numbered directory is a save, and there may be thousands of those.
            is_dated = bool(_DATED.search(name))
            if directory in looked_in or directory == self._run or (name[-1].isdigit() and not is_dated):
                continue
            below = [directory / each for each in listing(directory).directories[:16] if is_dated]
            if any(listing(each).is_run for each in (directory, *below)):
                continue
            logs = [
                log
                for each in (directory, *below)
                for log in listing(each).logs
                if is_dated or EVENT_FILE in log.name
            ]
            if logs:
                pattern = directory / f"*{EVENT_FILE}*" if not is_dated else logs[0]
                yield _last_change(logs), SharedLog(tuple(logs), pattern, logs[-1].parent)

    def _tracked(
        self, top: Path, wanted: Collection[str], *, is_far: bool
    ) -> Iterator[tuple[float, SharedLog]]:
        if os.path.isdir(top / "wandb"):
            self.stores.append(top / "wandb")
            for name in _directories_in(top / "wandb")[-_MAX_LISTED:]:
                path = (
                    top
                    / "wandb"
                    / name
                    / f"run-{name.split('-', 3 if name.startswith('offline') else 2)[-1]}.wandb"
                )
                if changed := _last_change([path]):
                    yield changed, SharedLog((path,), path, path.parent, is_far)
        for experiment in _directories_in(top / "mlruns"):
            self.stores.append(top / "mlruns" / experiment)
            for name in _directories_in(self.stores[-1])[:_MAX_LISTED]:
                run = self.stores[-1] / name
                if logs := _metric_files(run / "metrics", wanted):
                    settings = (run / "params", run / "tags/mlflow.runName")
                    yield _last_change(logs), SharedLog(logs, logs[0], logs[0].parent, is_far, settings)
        if os.path.isfile(top / DATABASE):
            self.stores.append(top)
            for name, (_, ended) in self._runs_in(top / DATABASE).items():
                path = top / DATABASE / name
                yield min(ended, _last_change([top / DATABASE])), SharedLog((path,), path, top, is_far)

    def _runs_in(self, path: Path) -> dict[str, tuple[float, float]]:
        """While the database is being written, the last answer stands."""
        with suppress(OSError):
            version, target = os.stat(path).st_mtime_ns, self._finder.target(path)
            if (
                target
                and self._databases.get(path, (None,))[0] != version
                and (runs := mlflow.runs_in(target)) is not None
            ):
                self._databases[path] = version, runs
        return self._databases.get(path, (0, {}))[1]

    def chosen(self, logs: Mapping[Path, Log], span: tuple[float, float]) -> list[SharedLog]:
        """Those that the surest kind of evidence speaks for."""
        read = [(each, [logs[path] for path in each.logs if path in logs]) for each in self.candidates]
        read = [(each, its) for each, its in read if any(log.segments or log.labelled for log in its)]
        timely = [(each, its) for each, its in read if _overlaps(its, span)]
        # A copy keeps the times in a log, and loses those of the saves.
        copied = [(each, its) for each, its in read if self._is_sole and _is_copied(its, span)]
        verdicts = [(each, self._names(each, its)) for each, its in timely or copied]
        named = [each for each, verdict in verdicts if verdict]
        return named or [each for each, verdict in verdicts if verdict is None and not each.is_far]

    def _names(self, candidate: SharedLog, logs: Sequence[Log]) -> bool | None:
        """True if its settings or its title name this run, and False if they name one beside it."""
        texts = {text for log in logs if log.tail.reader for text in log.tail.reader.mentions}
        texts.update(_texts_in(candidate.settings, self._finder.target))
        own = self._run
        if CHECKPOINTS.fullmatch(own.name) and candidate.is_far:
            own, texts = own.parent, {text.rstrip("/").removesuffix(f"/{own.name}") for text in texts}
        # A bare number among the settings is no directory, even if one is named so.
        ends = {text.rstrip("/").rpartition("/")[2] for text in texts if number(text) is None}
        if not CHECKPOINTS.fullmatch(own.name):
            return own.name in ends or None
        beside = set(filter(CHECKPOINTS.fullmatch, self._finder.listing(own.parent).directories))
        return own.name in ends if len(beside) > 1 and beside & ends else None


_listed = cached_by_directory(lambda directory: sorted(list_directory(directory).directories))


def _directories_in(store: Path) -> list[str]:
    try:
        return _listed(str(store))
    except OSError:
        return []


def _last_change(paths: Sequence[Path]) -> float:
    times = [0.0]
    for path in paths:
        with suppress(OSError):
            times.append(os.stat(path).st_mtime)
    return max(times)


def _metric_files(directory: Path, wanted: Collection[str]) -> tuple[Path, ...]:
    """The wanted ones come first, since only so many are read."""
    files = [Path(top, name) for top, _, names in os.walk(directory) for name in names]
    files.sort(key=lambda path: (str(path.relative_to(directory)).casefold() not in wanted, path))
    return tuple(files[:_MAX_METRIC_FILES])


def _texts_in(places: Sequence[Path], target: Callable[[Path], Path | None]) -> Iterator[str]:
    for place in places:
        files = [Path(top, name) for top, _, names in os.walk(place) for name in names] or [place]
        for path in filter(None, map(target, files[:_MAX_PARAMETERS])):
            with suppress(OSError, DamagedError):
                yield os.fsdecode(read_record(path, 4096))


def _times(logs: Sequence[Log]) -> tuple[float, float] | None:
    segments = [each for log in logs for track in log.segments.values() for each in track if each.began]
    return (min(each.began for each in segments), max(each.ended for each in segments)) if segments else None


def _overlaps(logs: Sequence[Log], span: tuple[float, float]) -> bool:
    """It was being written while the saves were. Where rows have no times, its last change has to do."""
    if (times := _times(logs)) is None:
        return max(log.tail.mtime for log in logs) >= span[0] - COPY_SECONDS
    return times[0] <= span[1] and times[1] >= span[0]


def _is_copied(logs: Sequence[Log], span: tuple[float, float]) -> bool:
    times, mtime = _times(logs), max(log.tail.mtime for log in logs)
    return times is not None and mtime > times[1] + COPY_SECONDS and abs(mtime - span[1]) < COPY_SECONDS
