"""One metric's rows between two restarts, in a space that does not grow with the log."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

# Of a metric with more rows than twice this, only the latest so many stay, and those that may be asked for.
RECENT_ROWS = 2048
# More rows than this at the first step, or several at each of this many first steps, are no restarts.
_FIRST_REPEATS, _FIRST_STEPS = 5, 3


class Segment:
    """Rows in order. A counter that the rows lack is 0 throughout, and is not among `counters`."""

    def __init__(self, counters: tuple[str, ...], generation: int, began: float) -> None:
        self.counters = counters
        self.steps, self.epochs, self.values = array("d"), array("d"), array("d")
        # How many restarts the log had seen at the last row.
        self.generation = generation
        # The wall times of the first and the last row, where the format has them.
        self.began = self.ended = began
        # Several rows share a step, and their mean counts.
        self.averaged = False
        # A row was asked for that had been dropped.
        self.missed = False
        self._total, self._count = 0.0, 0
        self._first_means: dict[int, float] = {}
        self._finest = counters[0]
        self._settled = 0
        self._dropped_to = float("-inf")
        self._spared: set[int] = set()

    def add(self, epoch: float, step: float, value: float, *, averages: bool) -> bool:
        """False if the row does not follow on from the last one."""
        if self.values:
            last_epoch, last_step = self.epochs[-1], self.steps[-1]
            if epoch < last_epoch or (epoch == last_epoch and step < last_step):
                return False
            if step < last_step:
                # It counts batches within an epoch.
                self.counters = ("epoch",)
            elif step == last_step and epoch == last_epoch:
                return self._repeat(value, averages)
        self.epochs.append(epoch)
        self.steps.append(step)
        self.values.append(value)
        self._total, self._count = value, 1
        return True

    def _repeat(self, value: float, averages: bool) -> bool:
        """In a log with one row a step, a second one means that the step was run again."""
        last = len(self.values) - 1
        self.averaged |= averages
        if not self.averaged and last and last - 1 not in self._first_means:
            return same(value, self.values[last])
        self._total += value
        self._count += 1
        mean = self._total / self._count
        if self.averaged:
            self.values[last] = mean
            return True
        self.values[last], self._first_means[last] = value, mean
        if self._count > _FIRST_REPEATS or len(self._first_means) == _FIRST_STEPS:
            self.averaged = True
            for index, each in self._first_means.items():
                self.values[index] = each
        return True

    @property
    def has_history(self) -> bool:
        """Its last row is more than what a trainer would write that has just started over."""
        return self.averaged or (len(self.values) > 1 and len(self.values) - 1 not in self._first_means)

    def column(self, counter: str) -> "array[float]":
        return self.epochs if counter == "epoch" else self.steps

    def at(self, counter: str, number: float) -> float | None:
        """The value at exactly this number. Of several rows in an epoch, the last."""
        column = self.epochs if counter == "epoch" else self.steps
        index = bisect_right(column, number) - 1
        if index >= 0 and column[index] == number:
            return self.values[index]
        if number <= self._dropped_to and counter == self._finest and number not in self._spared:
            self.missed |= index >= 0
        return None

    @property
    def is_crowded(self) -> bool:
        return len(self.values) - self._settled > 2 * RECENT_ROWS

    def thin(self, numbers: Sequence[int]) -> None:
        """Drop older rows, but for the first few, each epoch's last, and those at these sorted numbers."""
        start, end = max(self._settled, 3), len(self.values) - RECENT_ROWS
        column = self.column(self._finest)
        low, high = column[start - 1], column[end - 1]
        spared = set(numbers[bisect_left(numbers, low) : bisect_right(numbers, high)])
        epochs, by_epoch = self.epochs, self._finest == "epoch"
        kept = []
        for index in range(start, end):
            ends_epoch = epochs[index] != epochs[index + 1] and epochs[index].is_integer()
            asked = column[index] in spared
            if (asked and ends_epoch) if by_epoch else (asked or ends_epoch):
                kept.append(index)
        for each in (self.steps, self.epochs, self.values):
            each[start:end] = array("d", [each[index] for index in kept])
        self._spared.update(number for number in spared if number > self._dropped_to)
        self._settled, self._dropped_to = start + len(kept), high


def same(one: float, other: float) -> bool:
    return one == other or (one != one and other != other)
