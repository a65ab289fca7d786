"""Reads one metric off one source for each checkpoint, and weighs that against what is stored."""

import posixpath
from collections.abc import Iterator, Sequence

from msgspec import Struct

from ckptd.discovery.scores.alignment import agree
from ckptd.discovery.scores.restarts import COPY_SECONDS, Timeline
from ckptd.discovery.scores.saves import Saves
from ckptd.discovery.scores.segment import same
from ckptd.discovery.scores.source import Part, Source
from ckptd.model.scores import Alignment

LABEL = "label"


class Reading(Struct, kw_only=True):
    """What one source says of one metric. Checkpoints go by their index among the saves."""

    source: Source
    alignment: Alignment
    values: dict[int, float] = {}
    # The log has rows on both sides of these.
    skipped: set[int] = set()
    # The log has a row at their number, but it may be from the other side of a restart.
    unsure: set[int] = set()
    # Their value may replace a stored one: the log was corrected, or a mean has taken in more rows.
    revised: set[int] = set()
    # An earlier segment has the same value, so this is a second row that happens to be equal.
    repeated: set[int] = set()

    def disagreement(self, values: dict[int, float]) -> int | None:
        common = (index for index in self.values if index in values)
        return next((index for index in common if not agree(self.values[index], values[index])), None)


def read_track(
    saves: Saves, source: Source, parts: Sequence[Part], alignment: Alignment, name: str
) -> Reading:
    counter, offset, stride = alignment.counter, alignment.offset, alignment.stride or 1
    rows = [None if each is None else (each - offset) / stride for each in saves.numberings[alignment.number]]
    timeline = Timeline(parts, counter, saves, rows)
    reading = Reading(source=source, alignment=alignment)
    scored_to = max(
        (row for row, save in zip(rows, saves.all, strict=True) if row is not None and name in save.stored),
        default=0.0,
    )
    for index, (save, row) in enumerate(zip(saves.all, rows, strict=True)):
        if row is None:
            continue
        at = timeline.index_of(save, row)
        if at is None or timeline.parts[at].empty:
            if any(value is not None for value in _values(timeline.parts, counter, row)):
                reading.unsure.add(index)
            continue
        segment = timeline.parts[at].segment
        value = segment.at(counter, row)
        if value is None:
            goes_on = row < timeline.highs[at] or any(low > row for low in timeline.lows[at + 1 :])
            if goes_on and not segment.missed:
                reading.skipped.add(index)
            continue
        reading.values[index] = value
        stored = save.stored.get(name)
        if stored == value and not save.stale:
            continue
        earlier = [each for each in _values(timeline.parts[:at], counter, row) if each is not None]
        if any(same(value, each) for each in earlier):
            reading.repeated.add(index)
        # A log that was begun anew has not got as far as the old one, or has overwritten lower steps.
        is_same_log = timeline.highs[at] >= scored_to and (segment.averaged or len(segment.values) > 1)
        if stored is not None and is_same_log and not save.overtaken and not save.superseded:
            if not any(same(stored, each) for each in earlier):
                reading.revised.add(index)
    return reading


def _values(parts: Sequence[Part], counter: str, row: float) -> Iterator[float | None]:
    return (part.segment.at(counter, row) for part in parts if not part.empty)


def read_labels(saves: Saves, source: Source) -> dict[str, Reading]:
    """By metric, for a log that names its checkpoints: by path, by name, or by name less the extension."""
    by_name: dict[str, list[str]] = {}
    for label in source.labelled:
        by_name.setdefault(posixpath.basename(label), []).append(label)
    readings: dict[str, Reading] = {}
    oldest = min(save.checkpoint.time for save in saves.all)
    for index, save in enumerate(saves.all):
        path = save.checkpoint.name
        name = posixpath.basename(path)
        labels = by_name.get(name) or by_name.get(posixpath.splitext(name)[0], [])
        if len(labels) > 1:
            labels = [label for label in labels if f"/{label}".endswith(f"/{path}")]
        if len(labels) != 1:
            continue
        for metric, value in source.labelled[labels[0]].items():
            if metric not in readings:
                readings[metric] = Reading(source=source, alignment=Alignment(number="name:", counter=LABEL))
            if oldest <= source.mtime < save.checkpoint.time - COPY_SECONDS:
                readings[metric].unsure.add(index)
            else:
                readings[metric].values[index] = value
                readings[metric].revised.add(index)
    return readings


def stale_rows(saves: Saves, reading: Reading, name: str) -> dict[int, float]:
    """Rows of checkpoints that have just appeared below an older one which this same log scored.

    The trainer has gone back, and its log does not show that yet.
    """
    stale = {}
    earliest = float("inf")
    for index in sorted(reading.values, reverse=True):
        save, value = saves.all[index], reading.values[index]
        if name in save.stored and same(save.stored[name], value):
            earliest = min(earliest, save.checkpoint.time)
        elif save.arrived and save.checkpoint.time > earliest:
            stale[index] = value
    return stale
