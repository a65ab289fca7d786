"""How the rows of a log may belong to the saves where the two count different things."""

from collections.abc import Iterator
from fractions import Fraction

from ckptd.model.scores import Alignment
from ckptd.scores.numbering import Numbering, stride_of
from ckptd.scores.reach import recent_rows
from ckptd.scores.saves import Saves
from ckptd.scores.segment import Segment

_SAMPLE = 30
# A file's time comes from a clock that lags by up to one tick of the kernel.
_TICK_SECONDS = 0.005


def possible(numbering: Numbering, segment: Segment, counter: str) -> list[Alignment]:
    """The alignments under which the saves have rows and the log ends with them, the closest end first."""
    end, numbers, found = segment.column(counter)[-1], numbering.sorted[-_SAMPLE:], {}
    for offset, scale in _candidates(numbering, segment, counter):
        alignment = Alignment(number=numbering.name, counter=counter, offset=offset, scale=float(scale))
        rows = [alignment.row(number) for number in numbers]
        has_rows = all(segment.may_have(counter, row) for row in rows[:-1] or rows)
        gap = numbering.gap * scale
        if has_rows and rows[-1] - gap <= end <= rows[-1] + gap:
            found[alignment] = abs(end - rows[-1])
    return sorted(found, key=found.__getitem__)


def _candidates(numbering: Numbering, segment: Segment, counter: str) -> Iterator[tuple[int, Fraction]]:
    yield from ((offset, Fraction(1)) for offset in (0, 1, -1))
    rows, stride, top = recent_rows([segment], counter), numbering.stride, numbering.top
    if numbering.origin != "name" or len(numbering.sorted) < 2 or not rows[-1] > 0 < stride_of(rows):
        return
    if (one_to_one := Fraction(stride_of(rows), stride)) != 1:
        yield from ((offset, one_to_one) for offset in (0, -stride, stride))
    offset = -stride if numbering.sorted[0] == 0 else 0
    if numbering.is_even and top > offset and (factor := round(rows[-1] / (top - offset))) > 1:
        yield offset, Fraction(factor)


def by_times(saves: Saves, numbering: Numbering, segment: Segment, counter: str) -> Alignment | None:
    """The one alignment under which rows and saves take turns, each save next to its own row."""
    if not segment.times or segment.is_thinned or len(numbering.sorted) < 3:
        return None
    fitting = [
        each
        for each in possible(numbering, segment, counter)
        if _takes_turns(saves, numbering, segment, each)
    ]
    return fitting[0] if len(fitting) == 1 else None


def _takes_turns(saves: Saves, numbering: Numbering, segment: Segment, alignment: Alignment) -> bool:
    times, counter = segment.times, alignment.counter
    spacing = stride_of(recent_rows([segment], counter))
    if round(numbering.stride * alignment.scale, 6) % max(spacing, 1):
        return False
    # A trainer either logs and then saves, or saves and then logs. It does not change between the two.
    logs_first = saves_first = True
    for save, number in list(zip(saves.all, numbering.numbers, strict=True))[-_SAMPLE:]:
        if number is None:
            return False
        time, index = save.checkpoint.time, segment.index(counter, alignment.row(number))
        if index is None:
            logs_first, index = False, len(times)
        earlier = times[index - 1] if index else float("-inf")
        own, later = (times[at] if at < len(times) else float("inf") for at in (index, index + 1))
        logs_first &= own - _TICK_SECONDS <= time < later - _TICK_SECONDS
        saves_first &= earlier < time <= own
    return logs_first or saves_first
