"""One log file, as segments by metric."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

from ckptd.config.sources import MetricSource
from ckptd.discovery.scores.segment import Segment
from ckptd.metrics.reader import LogReader
from ckptd.metrics.row import LogRow
from ckptd.metrics.tail import Tail

MAX_METRICS = 2000
MAX_LABELS = 100_000
# Of a metric that starts over more often than this, the oldest segments are forgotten.
MAX_SEGMENTS = 100

# A metric's name, and the counters that its rows have. With none, a row's place counts: "line".
TrackKey = tuple[str, tuple[str, ...]]
_BOTH, _STEP, _EPOCH, _LINE = ("step", "epoch"), ("step",), ("epoch",), ("line",)


class Log:
    def __init__(self, path: Path, source: MetricSource | None) -> None:
        self.tail = Tail(path, source)
        # Counts the reads, so that what was worked out from the log can be reused until the next.
        self.version = 0
        self._start(None)

    def _start(self, reader: LogReader | None) -> None:
        self.segments: dict[TrackKey, list[Segment]] = {}
        self.labelled: dict[str, dict[str, float]] = {}
        # The segment that began at the latest restart, and how many restarts there were.
        self.restart: Segment | None = None
        self.generation = 0
        self._averages = bool(reader and reader.averages)
        self._excess = ""

    def read(self, numbers: Callable[[], Sequence[int]]) -> None:
        """Take in what is new. `numbers` gives, sorted, those at which a checkpoint may look for its row."""
        self.version += 1
        self.tail.read(self._start, partial(self._add, numbers))

    @property
    def problem(self) -> str:
        return self._excess or (self.tail.reader.problem if self.tail.reader else "")

    def missed(self, metrics: Collection[str]) -> bool:
        """A dropped row of one of these metrics, in lower case, was asked for."""
        return any(
            segment.missed
            for (name, _), segments in self.segments.items()
            if name.casefold() in metrics
            for segment in segments
        )

    def _add(self, numbers: Callable[[], Sequence[int]], row: LogRow) -> None:
        step, epoch = row.step, row.epoch
        if row.label and step is None and epoch is None:
            if len(self.labelled) < MAX_LABELS:
                self.labelled.setdefault(row.label.rstrip("/"), {}).update(row.values)
            else:
                self._excess = f"it names over {MAX_LABELS} checkpoints, and the rest is unread"
            return
        shape = (_LINE if epoch is None else _EPOCH) if step is None else (_STEP if epoch is None else _BOTH)
        for name, value in row.values.items():
            segments = self.segments.get((name, shape))
            if segments is None:
                if len(self.segments) >= MAX_METRICS:
                    self._excess = f"it has over {MAX_METRICS} metrics, and the later ones are unread"
                    continue
                segments = self.segments[name, shape] = [Segment(shape, self.generation, row.time)]
            segment = segments[-1]
            if shape is _LINE:
                step = segment.steps[-1] + 1 if segment.steps else 1
            if not segment.add(epoch or 0, step or 0, value, averages=self._averages):
                is_first = segment.generation == self.generation
                segment = Segment(shape, self.generation, row.time)
                segment.add(epoch or 0, step or 0, value, averages=self._averages)
                segments.append(segment)
                del segments[:-MAX_SEGMENTS]
                if is_first:
                    self.generation += 1
                    self.restart = segment
            segment.generation, segment.ended = self.generation, row.time
            if segment.is_crowded:
                segment.thin(numbers())
