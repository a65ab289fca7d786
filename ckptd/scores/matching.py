"""Reads one metric off one source for each checkpoint, and weighs that against what is stored."""

import posixpath
from collections.abc import Iterator, Sequence
from itertools import takewhile

from msgspec import Struct

from ckptd.model.scores import Alignment
from ckptd.scores.clues import COPY_SECONDS
from ckptd.scores.log import LABEL
from ckptd.scores.offsets import agree
from ckptd.scores.restarts import SegmentOrder
from ckptd.scores.saves import KnownSave, Saves
from ckptd.scores.segment import Segment, Unclear, same
from ckptd.scores.source import FileSegment, ScoreSource, Track


class Match(Struct, kw_only=True):
    """What one source says of one metric. Checkpoints go by their index among the saves."""

    source: ScoreSource
    alignment: Alignment
    # The counters that the rows have.
    counters: tuple[str, ...]
    # The rows since the log's last restart.
    segment: Segment | None = None
    ends_with_the_saves: bool = False
    values: dict[int, float] = {}
    # The counter's name in the log, and for each value the file, the line or 0, and that counter's number.
    column: str = ""
    places: dict[int, tuple[str, int, float | None]] = {}
    # The log has a row for these, but no one value.
    unclear: dict[int, Unclear] = {}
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

    def origin(self, index: int) -> str:
        file, line, row = self.places[index]
        place = "which names it" if row is None else f"{self.column} {row:.15g}"
        return f"{file}, line {line}, {place}" if line else f"{file}, {place}"

    def disagreement(self, values: dict[int, float]) -> int | None:
        common = (index for index in self.values if index in values)
        return next((index for index in common if not agree(self.values[index], values[index])), None)


def match_track(saves: Saves, source: ScoreSource, track: Track, alignment: Alignment, name: str) -> Match:
    counter, numbers = alignment.counter, saves.numberings[alignment.number].numbers
    rows = [None if each is None else alignment.row(each) for each in numbers]
    order = SegmentOrder(track.parts, counter, saves, rows)
    match = Match(source=source, alignment=alignment, counters=track.key.counters, segment=track.segments[-1])
    match.column = "value" if counter == "line" else track.column_name(counter) or counter
    numbering = saves.numberings[alignment.number]
    match.ends_with_the_saves = 0 <= order.highs[-1] - alignment.row(numbering.top) <= 1
    placed = zip(reversed(rows), reversed(saves.all), strict=True)
    scored = [(row, save) for row, save in placed if row is not None and name in save.stored]
    scored_to = scored[0][0] if scored else 0.0
    for index, (save, row) in enumerate(zip(saves.all, rows, strict=True)):
        if row is None:
            continue
        at = order.index_of(save, row)
        if at is None or order.parts[at].empty:
            if any(value is not None for value in _values(order.parts, counter, row)):
                match.unsure.add(index)
            continue
        segment = order.parts[at].segment
        found = segment.index(counter, row)
        if found is not None and (unclear := segment.doubt_at(found)):
            match.unclear[index] = unclear
            continue
        if found is not None and counter == "epoch" and _is_at_another_step(save, segment, found):
            continue
        if found is None:
            goes_on = row < order.highs[at] or any(low > row for low in order.lows[at + 1 :])
            if goes_on and not segment.missed:
                match.skipped.add(index)
            continue
        value = match.values[index] = segment.values[found]
        match.places[index] = order.parts[at].file, segment.lines[found] if segment.lines else 0, row
        if save.arrived and _follows_higher(save, row, scored, order.parts[at:], counter, name):
            match.stale.add(index)
        stored = save.stored.get(name)
        if stored is None and order.is_ahead(save, at):
            match.ahead.add(index)
        if not save.stale and (stored is None or same(stored, value)):
            continue
        others = list(_values(order.parts, counter, row))
        if any(each is not None and same(value, each) for each in others[:at]):
            match.repeated.add(index)
        if stored is None or save.overtaken or save.superseded:
            continue
        if any(each is not None and same(stored, each) for each in others):
            # Once the log is past the step, a checkpoint from before the restart would be overwritten.
            if save.provisional and row < order.highs[at] and stored in others[:at]:
                match.revised.add(index)
        # The log was corrected, not begun anew: a new one would not yet reach the highest scored save.
        elif order.highs[at] >= scored_to and (len(segment.values) > 1 or source.mixed_units):
            match.revised.add(index)
    return match


def _is_at_another_step(save: KnownSave, segment: Segment, index: int) -> bool:
    """The row is the last of the save's epoch, but was logged after the step in the save's name."""
    step = save.clues.name_counters.get("step")
    return step is not None and "step" in segment.counters and step + 1 < segment.steps[index] < 2 * step


def _follows_higher(
    save: KnownSave,
    row: float,
    scored: Sequence[tuple[float, KnownSave]],
    parts: Sequence[FileSegment],
    counter: str,
    name: str,
) -> bool:
    """These segments scored a higher step that was saved earlier. `scored` has the highest first."""
    return any(
        other.checkpoint.time < save.checkpoint.time
        and other.stored[name] in _values(parts, counter, its_row)
        for its_row, other in takewhile(lambda pair: pair[0] > row, scored)
    )


def _values(parts: Sequence[FileSegment], counter: str, row: float) -> Iterator[float | None]:
    return (None if part.empty else part.segment.at(counter, row) for part in parts)


def match_labels(saves: Saves, source: ScoreSource, track: Track) -> Match | None:
    """Match rows that name a checkpoint by its path, its name, its name less the extension, or a file in it.

    None if the rows name none of these saves.
    """
    by_name: dict[str, list[str]] = {}
    for label in track.labelled:
        for part in dict.fromkeys(label.split("/")[-3:]):
            by_name.setdefault(part, []).append(label)
    match = Match(
        source=source, alignment=Alignment(number="name:", counter=LABEL), counters=track.key.counters
    )
    oldest = min(save.checkpoint.time for save in saves.all)
    for index, save in enumerate(saves.all):
        path = save.checkpoint.name
        name = posixpath.basename(path)
        labels = by_name.get(name) or by_name.get(posixpath.splitext(name)[0], [])
        if len(labels) > 1:
            whole = f"{saves.run_name}/{path}"
            labels = [each for each in labels if f"/{each}".endswith(f"/{whole}")] or [
                each for each in labels if f"/{each}".endswith(f"/{path}")
            ]
        if len(labels) != 1:
            continue
        value = track.labelled[labels[0]].value
        if value is None and len(track.key.counters) > 1:
            return None
        if value is None:
            match.unclear[index] = Unclear()
        elif oldest <= source.mtime < save.checkpoint.time - COPY_SECONDS:
            match.unsure.add(index)
        else:
            match.values[index] = value
            match.places[index] = source.title, track.labelled[labels[0]].line, None
            match.revised.add(index)
    return match if match.values or match.unsure or match.unclear else None
