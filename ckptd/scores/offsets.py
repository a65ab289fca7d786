"""Works out the offset between the saves' numbers and one counter of a log that is in the same unit."""

import math
from collections.abc import Sequence
from functools import cached_property

from ckptd.logs.names import is_running_best
from ckptd.model.scores import Alignment
from ckptd.scores.numbering import Numbering, base_of, stride_of
from ckptd.scores.own import field_counters
from ckptd.scores.reach import recent_rows, unit_of
from ckptd.scores.saves import Saves
from ckptd.scores.segment import Segment, same
from ckptd.scores.source import ScoreSource, Track

_SAMPLE = 8
_COPY_INTERVALS = 5


def agree(one: float, other: float) -> bool:
    """Equal, but for float32 or for the rounding of whichever has fewer decimals."""
    if not (math.isfinite(one) and math.isfinite(other)):
        return same(one, other)
    if math.isclose(one, other, rel_tol=1e-6):
        return True
    decimals = next(
        (count for count in range(2, 9) if round(one, count) == one or round(other, count) == other), 9
    )
    return abs(one - other) <= 0.51 * 10.0**-decimals


class Pairing:
    """One numbering of the checkpoints, set against one counter of these tracks.

    Each test gives an alignment, or None if it cannot tell.
    """

    def __init__(
        self, saves: Saves, source: ScoreSource, numbering: Numbering, counter: str, tracks: list[Track]
    ) -> None:
        self.numbering, self.counter, self.tracks, self._source = numbering, counter, tracks, source
        pairs = zip(numbering.numbers, saves.all, strict=True)
        self._numbered = [(each, save) for each, save in pairs if each is not None]
        self._numbers, self._stride = numbering.sorted, numbering.stride
        columns = [segment.column(counter) for track in tracks for segment in track.segments]
        self._low, self._high = min(each[0] for each in columns), max(each[-1] for each in columns)
        distance = abs(math.log((abs(self._high) + 1) / (abs(numbering.top) + 1)))
        self.rank = (numbering.origin == "field", numbering.unit != unit_of(counter), round(distance, 1))

    def at(self, offset: int, stride: int = 1) -> Alignment:
        return Alignment(number=self.numbering.name, counter=self.counter, offset=offset, stride=stride)

    @cached_property
    def proven(self) -> Alignment | None:
        return self._by_own_scores()

    @cached_property
    def inferred(self) -> tuple[int, Alignment] | None:
        """The result of the surest test that has one, and that test's place among them."""
        # Saves 1, 3, 5 are every second one counted from 0 as well, if the log ends one after them.
        is_odd = self._numbers[:3] == [1, 3, 5] and self.numbering.is_even
        if is_odd and self._low == 1 and self._high == self.numbering.top + 1:
            return None
        results = (test() for test in (self._by_start, self._by_spacing, self._by_end))
        return next(((place, result) for place, result in enumerate(results) if result), None)

    def _value(self, segments: Sequence[Segment], row: float) -> float | None:
        values = (segment.at(self.counter, row) for segment in reversed(segments))
        return next((value for value in values if value is not None), None)

    def _has_row(self, segments: Sequence[Segment], row: float) -> bool:
        return any(segment.index(self.counter, row) is not None for segment in segments)

    def _by_own_scores(self) -> Alignment | None:
        """The scores in the checkpoints or their names are in the log at just one offset."""
        sample = [(row, save.clues.name_scores | save.own) for row, save in self._numbered[-_SAMPLE:]]
        names = {name for _, scores in sample for name in scores if not is_running_best(name)}
        offsets = set()
        for name in names:
            for track in self.tracks:
                for offset in (-1, 0, 1):
                    pairs = [
                        (scores[name], logged)
                        for row, scores in sample
                        if name in scores
                        and (logged := self._value(track.segments, row - offset)) is not None
                    ]
                    enough = len({own for own, _ in pairs}) >= (1 if name == track.key.name else 3)
                    if enough and all(agree(*pair) for pair in pairs):
                        offsets.add(offset)
        return self.at(offsets.pop()) if len(offsets) == 1 else None

    def _by_start(self) -> Alignment | None:
        first, top = self._numbers[0], self._numbers[-1]
        if self.counter != "line":
            return self.at(0) if first == self._low else None
        # Lines have no numbers of their own, so there must be about one for each save.
        stride = max(self._stride, 1) if first != 1 else 1
        if first == 0 and top - 1 <= self._high <= top + 1 + stride:
            return self.at(-1)
        if first == 1 and top - 2 <= self._high <= top + 1:
            return self.at(0)
        if (
            first in (0, stride)
            and stride > 1
            and self._high == (top - first) / stride + 1 == len(self._numbers) > 1
        ):
            return self.at(first - stride, stride)
        return None

    def _by_spacing(self) -> Alignment | None:
        """One side has only every Nth number, which shows whether it counts from 0 or from 1."""
        if self.counter == "line":
            return None
        own_base = base_of(self._numbers)
        for track in self.tracks:
            segments = track.segments
            rows = recent_rows(segments, self.counter)
            if stride_of(rows) < 2:
                continue
            hits = [
                sum(self._has_row(segments, row - offset) for row in self._numbers[-50:])
                for offset in (0, 1, -1)
            ]
            if hits[0] and not hits[1] and not hits[2] and (len(self._numbers) > 1 or self._numbers[0] > 1):
                return self.at(0)
            if hits[0] and self._low > 1 and own_base is not None and own_base == base_of(rows):
                return self.at(0)
        if self._stride > 1 and own_base == self._low:
            return self.at(0)
        # Saves at round numbers, which the log has reached.
        is_round = self._stride > 1 and self._numbers[0] % self._stride == 0
        if unit_of(self.counter) != "step" or not is_round or self._field_is_behind():
            return None
        newest = [track.segments[-1].column(self.counter)[-2:] for track in self.tracks]
        has_every_step = any(steps[-1] - steps[0] == 1 for steps in newest)
        return self.at(0) if has_every_step and self._high >= self._numbers[-1] else None

    def _field_is_behind(self) -> bool:
        """The checkpoint's own counter is one below its name's, so the log's may well be too."""
        row, save = self._numbered[-1]
        return field_counters(save.clues).get("step") == row - 1

    def _by_end(self) -> Alignment | None:
        """The first saves are gone, but both end at the same number, and neither is a step behind."""
        (top, newest), written = max(self._numbered, key=lambda pair: pair[0]), self._source.mtime
        if top != self._high and not (self._low == 1 and top == self._high + 1 and self.counter != "line"):
            return None
        earlier = [save.checkpoint.time for row, save in self._numbered if row < top]
        if not earlier and self._low != 1:
            return None
        gap = top - self._numbers[-2] if len(self._numbers) > 1 else 1
        interval = max(2.0, (newest.checkpoint.time - max(earlier, default=math.inf)) / gap)
        # From 0, the names could be one ahead, with the next save to come. From 1, the log could be. Either
        # puts about one interval between the two files, whereas a far larger gap is the work of a copy.
        lead = (written - newest.checkpoint.time) / interval
        save_may_be_due = self._low != 1 and 0.5 < lead < _COPY_INTERVALS
        row_may_be_due = self._low != 0 and top == self._high and 0.5 < -lead < _COPY_INTERVALS
        starts_one_apart = {self._numbers[0], self._low} == {0, 1}
        if save_may_be_due or row_may_be_due or starts_one_apart:
            return None
        return self.at(0)
