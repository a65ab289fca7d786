"""Which segment of a log was being written when a checkpoint was saved."""

from collections.abc import Sequence

from ckptd.scores.clues import COPY_SECONDS
from ckptd.scores.saves import KnownSave, Saves
from ckptd.scores.source import FileSegment

_FLUSH_SECONDS = 5.0


class SegmentOrder:
    """The segments of one metric, set against the saves. `rows` holds each save's number in the log."""

    def __init__(
        self, parts: Sequence[FileSegment], counter: str, saves: Saves, rows: Sequence[float | None]
    ) -> None:
        self.parts = [part for part in parts if counter in part.segment.counters]
        columns = [part.segment.column(counter) for part in self.parts]
        self.lows, self.highs = [column[0] for column in columns], [column[-1] for column in columns]
        self._placed = [(row, save) for row, save in zip(rows, saves.all, strict=True) if row is not None]
        self._rewound_at = saves.rewound_at
        self._top = max((row for row, save in self._placed if not save.superseded), default=0.0)
        self._newest = max((save.checkpoint.time for _, save in self._placed), default=0.0)
        self._first_after_rewind = self._find_rewind()
        self._has_directories = len({part.directory for part in self.parts}) > 1
        self._has_saves = [
            len(self.parts) > 1 and any(low <= row <= high for row, _ in self._placed)
            for low, high in zip(self.lows, self.highs, strict=True)
        ]

    def _find_rewind(self) -> int:
        """The index of the first segment that is newer than the superseded checkpoints."""
        left = [row for row, save in self._placed if save.superseded]
        if self._rewound_at is None or not left or not self.parts:
            return 0
        count, end = len(self.parts), max(left)
        times = (save.checkpoint.time for _, save in self._placed)
        resumed_at = min((time for time in times if time > self._rewound_at), default=self._rewound_at)
        if self.highs[-1] >= end > self._top or self.parts[-1].mtime < (self._rewound_at + resumed_at) / 2:
            return count
        restarts = [index for index in range(1, count) if self.lows[index] <= self.highs[index - 1]]
        if not restarts:
            return 0
        old = max(
            (index for index in range(restarts[-1]) if self.highs[index] >= end), default=restarts[-1] - 1
        )
        return min(index for index in restarts if index > old)

    def index_of(self, save: KnownSave, row: float) -> int | None:
        """None if the checkpoint belongs to no segment, or if it cannot be told to which."""
        if len(self.parts) == 1 and self._rewound_at is None:
            return None if row < self.lows[0] or self._is_long_over(save, 0) else 0
        indexes: Sequence[int] = range(len(self.parts))
        if self._has_directories:
            indexes = self._related(save, row)
        for position in range(len(indexes) - 1, -1, -1):
            index = indexes[position]
            if row < self.lows[index]:
                continue
            if self._rewound_at is not None:
                is_new = index >= self._first_after_rewind
                if save.checkpoint.time > self._rewound_at:
                    if not is_new:
                        return None
                elif is_new and (index or save.superseded):
                    continue
            rivals = [each for each in indexes[:position] if self.highs[each] >= row] if position else None
            verdict = self._is_within(save, row, index, rivals[-1]) if rivals else True
            if verdict is None or (verdict and self._is_long_over(save, index)):
                return None
            if verdict:
                return index
        return None

    def _related(self, save: KnownSave, row: float) -> list[int]:
        """The log beside a checkpoint is its own. Another directory's counts only as its continuation."""
        name = save.checkpoint.name
        indexes = range(len(self.parts))
        own = [
            i
            for i in indexes
            if self.parts[i].directory == ".." or name.startswith(f"{self.parts[i].directory}/")
        ]
        own = own or [index for index in indexes if self.parts[index].directory == "."]
        if not own:
            return list(indexes)
        if any(self.highs[index] >= row for index in own):
            return own
        for index in range(own[-1] + 1, len(self.parts)):
            if self.lows[index] <= self.lows[own[0]]:
                break
            own.append(index)
        return own

    def _is_long_over(self, save: KnownSave, index: int) -> bool:
        """The log went beyond every checkpoint, and had stopped long before this one was saved."""
        part = self.parts[index]
        return self.highs[index] > self._top and save.checkpoint.time > part.mtime + COPY_SECONDS

    def _is_within(self, save: KnownSave, row: float, index: int, rival: int) -> bool | None:
        """Whether it was saved after the restart that began this segment, or None if that is unknown."""
        part, earlier, time = self.parts[index], self.parts[rival], save.checkpoint.time
        if earlier.segment.began - COPY_SECONDS < time <= part.segment.ended and earlier.segment.began:
            if time <= earlier.segment.ended:
                return False
            if time >= part.segment.began:
                return True
        elif earlier.mtime < part.mtime and self._is_of_earlier_file(time, earlier.mtime, part.mtime):
            return False
        if self._rewound_at is not None and time > self._rewound_at:
            return True
        if row > self.highs[index]:
            if save.overtaken or (not self._has_saves[index] and time < part.mtime):
                return False
            return None
        if save.overtaken:
            return None
        # The row may be ahead of the save that will overwrite this checkpoint.
        if row == self.highs[index] and any(
            other > row and later.checkpoint.time > time for other, later in self._placed
        ):
            return None
        return True

    def _is_of_earlier_file(self, time: float, earlier: float, later: float) -> bool:
        """The times are not a copy's if the two files are far apart, or if a save came after the first."""
        if later - earlier > COPY_SECONDS:
            return time <= earlier + _FLUSH_SECONDS
        return time <= earlier < self._newest

    def is_ahead(self, save: KnownSave, index: int) -> bool:
        """The log had gone beyond every checkpoint before this one was saved, as an earlier run's has."""
        return self.highs[index] > self._top and save.checkpoint.time > self.parts[index].mtime
