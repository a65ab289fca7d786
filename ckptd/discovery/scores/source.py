"""A source of scores: one log, or the several files that a rotation or a resumed run made of it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from ckptd.config.sources import MetricSource
from ckptd.discovery.scores.finding import VERSION
from ckptd.discovery.scores.log import Log, TrackKey
from ckptd.discovery.scores.log_set import LogKey
from ckptd.discovery.scores.segment import Segment
from ckptd.metrics.names import SPLIT
from ckptd.metrics.tensorboard import EVENT_FILE
from ckptd.model.run import digest

CONFIGURED = "config:"
# What differs between the files of one log: a date, a time, a job's number or a rotation's.
_VARYING = re.compile(
    r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d[^/]*|\d{4}-\d\d-\d\d[-_T:.\d]*\d|\d{6,}(?:[-_]\d+)*|(?<=slurm-)\d+"
    r"|\.\d{1,3}(?=(?:\.log)?$)"
)


class FileSegment(Struct, frozen=True):
    """A segment, with what its file tells of it."""

    segment: Segment
    # The directory of its file, relative to the run, and when that file was last written.
    directory: str
    mtime: float
    # The log restarted, and this metric has had no row since. `segment` is then another metric's.
    empty: bool = False


class ScoreSource(Struct, frozen=True, kw_only=True):
    # The name stays the same across scans and moves of the run. The title is what messages show.
    name: str
    title: str
    settings: MetricSource | None
    tracks: dict[TrackKey, list[FileSegment]]
    labelled: dict[str, dict[str, float]]
    mtime: float
    mixed_units: bool
    rounded: bool
    # The directory that says what was measured, such as `eval`, or else the file's own name.
    qualifier: str
    held_out: bool


def source_name(run: Path, entry: LogKey) -> str:
    path, settings = entry
    if settings:
        return configured_name(settings)
    relative = os.path.relpath(path, run)
    directory, _, name = relative.rpartition("/")
    if VERSION.fullmatch(path.parent.name):
        directory = "version_*"
    return _VARYING.sub("", f"{directory}/{EVENT_FILE if EVENT_FILE in name else name}")


def configured_name(settings: MetricSource) -> str:
    return CONFIGURED + digest(settings.file, settings.step, settings.regex, settings.offset, settings.name)


def sources_of(run: Path, logs: Mapping[LogKey, Log]) -> list[ScoreSource]:
    """The configured ones first, in their order."""
    families: dict[str, list[tuple[LogKey, Log]]] = {}
    for entry, log in logs.items():
        if log.segments or log.labelled:
            families.setdefault(source_name(run, entry), []).append((entry, log))
    return [_joined(run, name, sorted(files, key=_age)) for name, files in families.items()]


def _age(file: tuple[LogKey, Log]) -> tuple[object, ...]:
    """Oldest first. Numbers in names say more than times, which a copy loses."""
    (path, _), log = file
    began = min((segments[0].began for segments in log.segments.values()), default=0.0)
    rotation = re.search(r"\.(\d{1,3})(?:\.log)?$", path.name)
    numbers = [int(each) for each in re.findall(r"\d{1,30}", str(path))]
    return began, -int(rotation[1]) if rotation else 0, numbers, log.tail.mtime


def _joined(run: Path, name: str, files: list[tuple[LogKey, Log]]) -> ScoreSource:
    tracks: dict[TrackKey, list[FileSegment]] = {}
    labelled: dict[str, dict[str, float]] = {}
    restart: FileSegment | None = None
    current: set[TrackKey] = set()
    for (path, _), log in files:
        directory, mtime = os.path.relpath(path.parent, run), log.tail.mtime
        labelled |= log.labelled
        for key, segments in log.segments.items():
            if key in tracks and _first(segments[0]) <= _last(tracks[key][-1].segment):
                restart, current = FileSegment(segments[0], directory, mtime, empty=True), set()
        if log.restart:
            restart, current = FileSegment(log.restart, directory, mtime, empty=True), set()
        for key, segments in log.segments.items():
            tracks.setdefault(key, []).extend(FileSegment(segment, directory, mtime) for segment in segments)
            if segments[-1].generation == log.generation:
                current.add(key)
    if restart:
        for key in tracks.keys() - current:
            tracks[key].append(restart)
    (path, settings), log = files[-1]
    reader = log.tail.reader
    is_events = EVENT_FILE in path.name
    qualifier = path.parent.name if is_events or re.fullmatch(SPLIT, path.parent.name) else path.stem
    return ScoreSource(
        name=name,
        title=os.path.relpath(path, run),
        settings=settings,
        tracks=tracks,
        labelled=labelled,
        mtime=max(log.tail.mtime for _, log in files),
        mixed_units=bool(reader and reader.mixed_units),
        rounded=bool(reader and reader.rounded),
        qualifier=qualifier,
        held_out=is_events and path.parent != run and bool(re.fullmatch(r"(e?val|dev).*", qualifier)),
    )


def _first(segment: Segment) -> tuple[float, float]:
    return segment.epochs[0], segment.steps[0]


def _last(segment: Segment) -> tuple[float, float]:
    return segment.epochs[-1], segment.steps[-1]
