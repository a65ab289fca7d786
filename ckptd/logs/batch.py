"""Many rows at once.

A long log is mostly rows that differ only in their numbers. A reader offers a stretch of those as columns,
which takes no Python object for each row. Whatever it cannot offer, or is refused, it reads row by row. So
batches change how long a read takes, and never its result.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, repeat
from operator import itemgetter, lt, ne
from typing import TypeAlias, TypeVar

from ckptd.logs.row import LogRow

T = TypeVar("T")
Column: TypeAlias = "array[float]"

# Fewer rows than the first are quicker one by one, and the second bounds the memory.
MIN_ROWS, MAX_ROWS = 16, 4096
# With at most this share of other rows, it is quicker to delete those than to pick the rest.
RARE = 1 / 32


@dataclass
class RowBatch:
    """Rows that are like `last` in all but these numbers. What the rows lack is 0 throughout."""

    last: LogRow
    # Where each row is in the stretch.
    places: Sequence[int]
    steps: Column
    epochs: Column
    counters: dict[str, Column]
    times: Column
    values: dict[str, Column]
    # Empty if the format has no lines.
    lines: "array[int]"

    @cached_property
    def advances(self) -> bool:
        """Whether each row has a later epoch than the one before, or a later step in the same epoch."""
        if self._steps_advance and self.rises["epoch"]:
            return True
        places = list(zip(self.epochs, self.steps, strict=True))
        return all(map(lt, places, places[1:]))

    @cached_property
    def _steps_advance(self) -> bool:
        steps = self.steps.tolist()
        return all(map(lt, steps, steps[1:]))

    @cached_property
    def rises(self) -> dict[str, bool]:
        """By counter, whether it never goes back."""
        others = {name: _is_sorted(each) for name, each in self.counters.items()}
        return others | {
            "epoch": _is_sorted(self.epochs),
            "step": self._steps_advance or _is_sorted(self.steps),
        }

    @cached_property
    def stands_still(self) -> bool:
        return all(map(_is_level, (self.steps, self.epochs, *self.counters.values())))


# It takes all the batches of a stretch and returns True, or else takes none.
TakeBatches = Callable[[Sequence[RowBatch]], bool]


def _is_level(column: Column) -> bool:
    return column[0] == column[-1] and column.tobytes() == column[:1].tobytes() * len(column)


def _is_sorted(column: Column) -> bool:
    return _is_level(column) or sorted(numbers := column.tolist()) == numbers


def column_of(texts: Sequence[str]) -> Column:
    """Raises what `float` does. An epoch or a learning rate is often the same throughout."""
    if texts[0] == texts[-1] and texts.count(texts[0]) == len(texts):
        return array("d", [float(texts[0])]) * len(texts)
    return array("d", list(map(float, texts)))


def batch_like(
    last: LogRow, places: Sequence[int], numbers: dict[str, Column], scores: Sequence[Column]
) -> RowBatch | None:
    """`numbers` has the counters by their columns' names. `scores` are in the order of the row's."""
    (step, epoch), others = last.columns, last.counters or {}
    if len(scores) != len(last.values) or not numbers.keys() >= {*filter(None, last.columns), *others}:
        return None
    zeros = array("d", [0]) * len(places)
    return RowBatch(
        last,
        places,
        steps=numbers[step] if step else zeros,
        epochs=numbers[epoch] if epoch else zeros,
        counters={name: numbers[name] for name in others},
        times=zeros,
        values=dict(zip(last.values, scores, strict=True)),
        lines=array("q"),
    )


def interleaved(batches: Sequence[RowBatch], name: str) -> RowBatch:
    """One metric's rows from several batches with the same counters, in the order of the log."""
    places = [place for each in batches for place in each.places]
    order = sorted(range(len(places)), key=places.__getitem__)

    def joined(columns: Iterable[Column]) -> Column:
        return array("d", picked(list(chain.from_iterable(columns)), order))

    last = max(batches, key=lambda each: each.places[-1]).last
    return RowBatch(
        last,
        picked(places, order),
        steps=joined(each.steps for each in batches),
        epochs=joined(each.epochs for each in batches),
        counters={key: joined(each.counters[key] for each in batches) for key in batches[0].counters},
        times=joined(each.times for each in batches),
        values={name: joined(each.values[name] for each in batches)},
        lines=array("q", sorted(chain.from_iterable(each.lines for each in batches))),
    )


class _AllBut(list[int]):
    """All indexes but a few."""

    def __init__(self, count: int, left_out: list[int]) -> None:
        self.left_out = left_out
        super().__init__(picked(range(count), self))


def picked(items: Sequence[T], indexes: Sequence[int]) -> Sequence[T]:
    """`indexes` holds none twice."""
    if isinstance(indexes, range):
        return items[indexes.start : indexes.stop : indexes.step]
    if isinstance(indexes, _AllBut):
        rest = list(items)
        for index in reversed(indexes.left_out):
            del rest[index]
        return rest
    return itemgetter(*indexes)(items) if len(indexes) > 1 else [items[index] for index in indexes]


def grouped(keys: Sequence[Hashable]) -> list[Sequence[int]]:
    """The indexes of equal keys. It is empty if they are of too many kinds for batches to save time."""
    count, middle = len(keys), keys[len(keys) // 2]
    if not (others := count - keys.count(middle)):
        return [range(count)]
    if others <= RARE * count:
        rare = list(compress(range(count), map(ne, keys, repeat(middle))))
        parts = [picked(rare, each) for each in grouped(picked(keys, rare))]
        return parts and [_AllBut(count, rare), *parts]
    # A trainer often writes one row of each kind in turn.
    if (period := len(set(keys[:MIN_ROWS]))) < MIN_ROWS and keys[period:] == keys[:-period]:
        return [range(start, count, period) for start in range(period)]
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return [*groups.values()] if len(groups) <= max(MIN_ROWS, len(keys) // 4) else []


class Stretches:
    """Finds the stretches that can be taken whole, and wastes little time on a log that has none."""

    def __init__(self) -> None:
        self._length = 16 * MIN_ROWS
        # The first rows are read singly, since a batch only continues a metric that is already known.
        self._singly, self._pause = MIN_ROWS, 1

    def left_over(self, count: int, offer: Callable[[int, int], int | None]) -> Iterator[range]:
        """Offers `count` rows in stretches, and yields those that the caller must then read one by one.

        `offer` gets a start and an end. It returns how many rows were taken from the start on: 0 if a shorter
        stretch might be taken, and None if not.
        """
        at = 0
        while at < count:
            if self._singly or count - at < MIN_ROWS:
                end = min(count, at + self._singly) if self._singly else count
                self._singly = max(0, self._singly - (end - at))
                yield range(at, end)
                at = end
                continue
            length = min(self._length, count - at)
            if taken := offer(at, at + length):
                at += taken
                self._length, self._pause = min(MAX_ROWS, 2 * self._length), 1
            elif taken is not None and length > MIN_ROWS:
                self._length = max(MIN_ROWS, length // 4)
            else:
                self._singly, self._pause = self._pause, min(MAX_ROWS, 2 * self._pause)
                self._length = max(self._length, 16 * MIN_ROWS) if self._pause > MIN_ROWS else self._length
