"""Works out which of a log's counters holds a checkpoint's number, and at what offset."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from ckptd.discovery.scores.log import TrackKey
from ckptd.discovery.scores.own import field_counters
from ckptd.discovery.scores.saves import Saves
from ckptd.discovery.scores.segment import Segment, same
from ckptd.discovery.scores.source import ScoreSource
from ckptd.metrics.names import is_running_best, role_of
from ckptd.model.scores import Alignment

_SAMPLE = 8
# From this many steps between saves on, a number is no count of epochs.
_STEP_STRIDE = 10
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


def align(saves: Saves, source: ScoreSource) -> dict[TrackKey, Alignment]:
    """The alignment of each of the source's tracks for which it can be known."""
    found: dict[TrackKey, Alignment] = {}
    exact = [key for key in saves.numberings if key.startswith("row:")]
    if exact and not (source.settings and (source.settings.step or source.settings.offset is not None)):
        for key in source.tracks:
            if number := next((each for each in exact if each[4:] in _counters(source, key)), None):
                found[key] = Alignment(number=number, counter=number[4:])
        if not source.settings:
            return found
    for key in source.tracks.keys() - found.keys():
        known = saves.remembered.get(key[0])
        is_ours = known and known.log == source.name and known.number in saves.numberings
        if known and is_ours and known.counter in _counters(source, key):
            found[key] = known
    if len(found) == len(source.tracks):
        return found
    pairings = sorted(_pairings(saves, source), key=lambda pairing: pairing.rank)
    offset = source.settings.offset if source.settings else None
    for test in (_Pairing.by_own_scores, _Pairing.by_start, _Pairing.by_spacing, _Pairing.by_end):
        for pairing in pairings:
            keys = [key for key in pairing.keys if key not in found]
            if keys and (result := (offset, 1) if offset is not None else test(pairing)):
                alignment = Alignment(
                    number=pairing.number, counter=pairing.counter, offset=result[0], stride=result[1]
                )
                found |= dict.fromkeys(keys, alignment)
    return found


def _counters(source: ScoreSource, key: TrackKey) -> set[str]:
    return set.intersection(*(set(part.segment.counters) for part in source.tracks[key] if not part.empty))


def _pairings(saves: Saves, source: ScoreSource) -> Iterator["_Pairing"]:
    column = source.settings and source.settings.step
    in_unit = [each for each in saves.numberings if column and each.endswith(f":{role_of(column)[0]}")]
    in_unit = [each for each in in_unit if not each.startswith("row:")]
    if in_unit and "name:" in saves.numberings:
        in_unit.append("name:")
    # A configured offset is from the checkpoint's number as the user sees it, not from the trainer's row.
    for number, numbers in saves.numberings.items():
        if number.startswith("row:") or (in_unit and number not in in_unit):
            continue
        for counter in ("step", "epoch", "line"):
            keys = [key for key in source.tracks if counter in _counters(source, key)]
            if keys and (pairing := _Pairing(saves, source, number, numbers, counter, keys)).keys:
                yield pairing


class _Pairing:
    """One numbering of the checkpoints, set against one counter of the log.

    Each test gives an offset and a stride, or None if it cannot tell.
    """

    def __init__(
        self,
        saves: Saves,
        source: ScoreSource,
        number: str,
        numbers: list[int | None],
        counter: str,
        keys: list[TrackKey],
    ) -> None:
        self.number, self.counter, self._source = number, counter, source
        self._numbered = [
            (each, save) for each, save in zip(numbers, saves.all, strict=True) if each is not None
        ]
        self._numbers = sorted({each for each, _ in self._numbered})
        self._stride = _stride(self._numbers)
        self._segments = {
            key: [part.segment for part in source.tracks[key] if not part.empty] for key in keys
        }
        self.keys = [key for key in keys if self._is_same_unit(key)]
        columns = [segment.column(counter) for key in self.keys for segment in self._segments[key]]
        self._low = min((column[0] for column in columns), default=0)
        self._high = max((column[-1] for column in columns), default=0)
        distance = abs(math.log((abs(self._high) + 1) / (abs(self._numbers[-1]) + 1)))
        self.rank = (number.startswith("field:"), not number.endswith(f":{counter}"), round(distance, 1))

    def _is_same_unit(self, key: TrackKey) -> bool:
        unit, settings = self.number.partition(":")[2], self._source.settings
        if settings and (settings.step or settings.regex or settings.offset is not None) and len(key[1]) == 1:
            return True
        if self.counter == "line":
            return True
        if unit == self.counter and not (self._source.mixed_units and unit == "step"):
            return True
        if unit and unit != self.counter and (len(key[1]) > 1 or unit == "step"):
            return False
        high = max(segment.column(self.counter)[-1] for segment in self._segments[key])
        top = self._numbers[-1]
        if self.counter == "epoch":
            return top <= 3 * high + 3 * min(self._stride, _STEP_STRIDE)
        if unit == "step" or (not unit and self._stride >= _STEP_STRIDE):
            # A tag that counts epochs stays far below the steps.
            return not self._source.mixed_units or high >= self._numbers[0] - 1
        return high <= 3 * top + 3 or self._counts_like(key)

    def _counts_like(self, key: TrackKey) -> bool:
        """The only counter of a plain log, beside checkpoints whose names give no unit."""
        return (
            not self._source.mixed_units and len(key[1]) == 1 and self.number == "name:" and self._stride > 1
        )

    def _value(self, segments: Sequence[Segment], row: float) -> float | None:
        values = (segment.at(self.counter, row) for segment in reversed(segments))
        return next((value for value in values if value is not None), None)

    def by_own_scores(self) -> tuple[int, int] | None:
        """The scores in the checkpoints or their names are in the log at just one offset."""
        sample = [(row, save.clues.name_scores | save.own) for row, save in self._numbered[-_SAMPLE:]]
        names = {name for _, scores in sample for name in scores if not is_running_best(name)}
        offsets = set()
        for name in names:
            for key in self.keys:
                for offset in (-1, 0, 1):
                    pairs = [
                        (scores[name], logged)
                        for row, scores in sample
                        if name in scores
                        and (logged := self._value(self._segments[key], row - offset)) is not None
                    ]
                    enough = len({own for own, _ in pairs}) >= (1 if name == key[0] else 3)
                    if enough and all(agree(*pair) for pair in pairs):
                        offsets.add(offset)
        return (offsets.pop(), 1) if len(offsets) == 1 else None

    def by_start(self) -> tuple[int, int] | None:
        first, top = self._numbers[0], self._numbers[-1]
        if self.counter != "line":
            return (0, 1) if first == self._low else None
        # Lines have no numbers of their own, so there must be about one for each save.
        stride = max(self._stride, 1) if first != 1 else 1
        if first == 0 and top - 1 <= self._high <= top + 1 + stride:
            return -1, 1
        if first == 1 and top - 2 <= self._high <= top + 1:
            return 0, 1
        if (
            first in (0, stride)
            and stride > 1
            and self._high == (top - first) / stride + 1 == len(self._numbers) > 1
        ):
            return first - stride, stride
        return None

    def by_spacing(self) -> tuple[int, int] | None:
        """One side has only every Nth number, which shows whether it counts from 0 or from 1."""
        if self.counter == "line":
            return None
        own_base = _base(self._numbers)
        for key in self.keys:
            segments = self._segments[key]
            rows = sorted({int(row) for each in segments for row in each.column(self.counter)[-50:]})
            if _stride(rows) < 2:
                continue
            hits = [
                sum(self._value(segments, row - offset) is not None for row in self._numbers[-50:])
                for offset in (0, 1, -1)
            ]
            if hits[0] and not hits[1] and not hits[2] and (len(self._numbers) > 1 or self._numbers[0] > 1):
                return 0, 1
            if hits[0] and self._low > 1 and own_base is not None and own_base == _base(rows):
                return 0, 1
        if self._stride > 1 and own_base == self._low:
            return 0, 1
        # Saves at round numbers, which the log has reached.
        is_round = self._stride > 1 and self._numbers[0] % self._stride == 0
        if self.counter != "step" or not is_round or self._field_is_behind():
            return None
        newest = [segments[-1].column("step")[-2:] for segments in map(self._segments.__getitem__, self.keys)]
        has_every_step = any(steps[-1] - steps[0] == 1 for steps in newest)
        return (0, 1) if has_every_step and self._high >= self._numbers[-1] else None

    def _field_is_behind(self) -> bool:
        """The checkpoint's own counter is one below its name's, so the log's may well be too."""
        row, save = self._numbered[-1]
        return field_counters(save.clues).get("step") == row - 1

    def by_end(self) -> tuple[int, int] | None:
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
        return 0, 1


def _stride(numbers: Sequence[int]) -> int:
    """The spacing of sorted numbers. The last is ignored, since a training may end between two saves."""
    if len(numbers) == 1:
        return abs(numbers[0])
    regular = numbers[:-1] if len(numbers) > 3 else numbers
    return math.gcd(*(later - earlier for earlier, later in pairwise(regular)))


def _base(numbers: Sequence[int]) -> int | None:
    """Whether they count from 0 or from 1: 5, 10, 15 are from 1, and 4, 9, 14 from 0."""
    first, stride = numbers[0], _stride(numbers)
    if first in (0, 1):
        return first
    if stride < 2:
        return None
    return {0: 1, stride - 1: 0}.get(first % stride)
