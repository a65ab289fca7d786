"""Whether a counter of a log can be in the unit of the saves' numbers, and how far it goes beside them."""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import pairwise

from ckptd.scores.clues import COPY_SECONDS
from ckptd.scores.numbering import Numbering, stride_of
from ckptd.scores.saves import Saves
from ckptd.scores.segment import Segment
from ckptd.scores.source import ScoreSource, Track

# From this many steps between saves on, a number is no count of epochs.
_STEP_STRIDE = 10
# Two counters of one training in different units differ by a factor of two or more, less a little lag.
_OTHER_UNIT = 1.8


class Reach(Enum):
    # It ends about where the saves do.
    LEVEL = auto()
    # It stops short of them, as the log of a late evaluation does.
    LATE = auto()
    # It stops far short, though it has rows between the saves and was written after them.
    SHORT = auto()
    # It runs far past the newest save.
    FAR = auto()


def unit_of(counter: str) -> str:
    return counter if counter in ("epoch", "line") else "step"


def recent_rows(segments: Sequence[Segment], counter: str) -> list[int]:
    return sorted({int(row) for each in segments for row in each.column(counter)[-50:]})


def may_pair(saves: Saves, numbering: Numbering, source: ScoreSource, track: Track, counter: str) -> bool:
    """False if the names of the two, or what else the checkpoints hold, show that they count other things."""
    unit, settings, is_alone = numbering.unit, source.settings, len(track.key.counters) == 1
    if settings and settings.step and "epoch" in track.key.counters:
        return counter == "epoch"
    if settings and (settings.step or settings.regex or settings.is_mapped) and is_alone:
        return True
    if counter == "line":
        return True
    if counter == "epoch" and not saves.end_epochs(numbering):
        return False
    if track.key.is_carried and counter != "epoch" and not _is_even(track.segments[-1], counter):
        # The step above an evaluation is then only the last one that happened to be printed.
        return False
    if unit == unit_of(counter) and not (source.mixed_units and unit == "step"):
        return True
    if unit and unit != unit_of(counter) and ("epoch" in track.key.counters or unit == "step"):
        return False
    high = max(segment.column(counter)[-1] for segment in track.segments)
    if counter == "epoch":
        return numbering.top <= 3 * high + 3 * min(numbering.stride, _STEP_STRIDE)
    if unit == "step" or (not unit and numbering.stride >= _STEP_STRIDE):
        # A tag that counts epochs stays far below the steps.
        return not source.mixed_units or high >= numbering.sorted[0] - 1
    is_only_counter = is_alone and not source.mixed_units and numbering.name == "name:"
    return high <= 3 * numbering.top + 3 or (is_only_counter and numbering.stride > 1)


def _is_even(segment: Segment, counter: str) -> bool:
    steps = segment.column(counter)[-20:]
    return (
        len({later - earlier for earlier, later in pairwise(steps[1:-1] if len(steps) > 4 else steps)}) <= 1
    )


def reach_of(saves: Saves, numbering: Numbering, source: ScoreSource, track: Track, counter: str) -> Reach:
    if counter == "line":
        return Reach.LEVEL
    segments, top, gap = track.segments, numbering.top, numbering.gap
    end = segments[-1].column(counter)[-1]
    if end >= max(top + 2 * gap - (gap > 2), min(_OTHER_UNIT * top, 2 * top - 1)):
        return Reach.LEVEL if _explains_more_rows(saves, numbering, source, track, counter) else Reach.FAR
    high, live = max(segment.column(counter)[-1] for segment in segments), numbering.live
    if high >= live[max(len(live) - 2, 0)] - 1:
        return Reach.LEVEL
    rows = recent_rows(segments, counter)
    is_between_saves = stride_of(rows) < numbering.stride and len(rows) > 1
    if is_between_saves and _OTHER_UNIT * high <= live[-1]:
        beyond = (
            save
            for save, each in zip(saves.all, numbering.numbers, strict=True)
            if each and each > high + gap
        )
        if any(save.checkpoint.time <= source.mtime for save in beyond):
            return Reach.SHORT
    return Reach.LATE


def _explains_more_rows(
    saves: Saves, numbering: Numbering, source: ScoreSource, track: Track, counter: str
) -> bool:
    """Whether something shows that the training went on without saving, as when only records are saved."""
    if counter == "epoch" and (numbering.unit == "epoch" or not numbering.is_even):
        return True
    times = [save.checkpoint.time for save in saves.all]
    if source.mtime < min(times) - COPY_SECONDS:
        # The log is an earlier training's, which the search for restarts will find.
        return True
    segment = track.segments[-1]
    if len(numbering.sorted) > 1 and (elapsed := max(times) - min(times)) > 1:
        pace = elapsed / (numbering.top - numbering.sorted[0])
        expected = pace * (segment.column(counter)[-1] - numbering.top)
        if 0.7 * expected < source.mtime - max(times) < 1.3 * expected:
            return True
    return len(numbering.sorted) > 2 and _are_records(numbering, segment, counter)


def _are_records(numbering: Numbering, segment: Segment, counter: str) -> bool:
    """The saves are at just those rows that beat all earlier rows, from the first save on."""
    for sign in (1, -1):
        best, records = float("inf"), []
        for row, value in zip(segment.column(counter), segment.values, strict=True):
            if sign * value < best:
                best = sign * value
                records += [row] if row >= numbering.sorted[0] else []
        if records == numbering.sorted:
            return True
    return False
