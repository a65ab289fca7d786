"""Reads one metric off one source for each checkpoint, and weighs that against what is stored."""

import posixpath
from collections.abc import Iterator, Sequence
from itertools import takewhile

from msgspec import Struct

from ckptd.discovery.scores.alignment import agree
from ckptd.discovery.scores.restarts import COPY_SECONDS, Timeline
from ckptd.discovery.scores.saves import Save, Saves
from ckptd.discovery.scores.segment import same
from ckptd.discovery.scores.source import Part, Source
from ckptd.model.scores import Alignment

LABEL = "label"


class Reading(Struct, kw_only=True):
    """What one source says of one metric. Checkpoints go by their index among the saves."""

    source: Source
    alignment: Alignment
    values: dict[int, float] = {}
    # They appeared below an older save that this log scored: the trainer went back, and its log has not yet.
    stale: set[int] = set()
    # The log was already past these when they were saved, so a restart may yet bring their real rows.
    ahead: set[int] = set()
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
    placed = zip(reversed(rows), reversed(saves.all), strict=True)
    scored = [(row, save) for row, save in placed if row is not None and name in save.stored]
    scored_to = scored[0][0] if scored else 0.0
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
        if save.arrived and _follows_higher(save, row, scored, timeline.parts[at:], counter, name):
            reading.stale.add(index)
        stored = save.stored.get(name)
        if stored is None and timeline.is_ahead(save, at):
            reading.ahead.add(index)
        if not save.stale and (stored is None or same(stored, value)):
            continue
        others = list(_values(timeline.parts, counter, row))
        if any(each is not None and same(value, each) for each in others[:at]):
            reading.repeated.add(index)
        if stored is None or save.overtaken or save.superseded:
            continue
        if any(each is not None and same(stored, each) for each in others):
            # Once the log is past the step, a checkpoint from before the restart would be overwritten.
            if save.provisional and row < timeline.highs[at] and stored in others[:at]:
                reading.revised.add(index)
        # A log that was begun anew has not got as far as the old one, or has overwritten lower steps.
        elif timeline.highs[at] >= scored_to and segment.has_history:
            reading.revised.add(index)
    return reading


def _follows_higher(
    save: Save,
    row: float,
    scored: Sequence[tuple[float, Save]],
    parts: Sequence[Part],
    counter: str,
    name: str,
) -> bool:
    """These segments scored a higher step that was saved earlier. `scored` has the highest first."""
    return any(
        other.checkpoint.time < save.checkpoint.time
        and other.stored[name] in _values(parts, counter, its_row)
        for its_row, other in takewhile(lambda pair: pair[0] > row, scored)
    )


def _values(parts: Sequence[Part], counter: str, row: float) -> Iterator[float | None]:
    return (None if part.empty else part.segment.at(counter, row) for part in parts)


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
