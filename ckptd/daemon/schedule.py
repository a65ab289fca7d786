"""When each run is looked at next."""

import math
import random
import time
from pathlib import Path

# Behind events, the timer only catches what they missed.
BEHIND_EVENTS = 900.0
# Polling follows how lately a run changed: an active one often, a quiet one rarely.
_POLL_AT_MOST_EVERY, _POLL_AT_LEAST_EVERY = 2.0, 300.0
_POLL_SHARE_OF_QUIET = 1 / 30
# A burst of events is one pass, and a log that never rests takes a tenth of the thread at most.
_GATHER = 0.02
_BETWEEN_LOG_PASSES = 0.3


def jittered(seconds: float) -> float:
    """So that many daemons do not reach a metadata server in step."""
    return seconds * random.uniform(0.8, 1.2)


def poll_interval(quiet_for: float) -> float:
    return min(_POLL_AT_LEAST_EVERY, max(_POLL_AT_MOST_EVERY, quiet_for * _POLL_SHARE_OF_QUIET))


class Schedule:
    """Times are on the monotonic clock."""

    def __init__(self) -> None:
        self._due: dict[Path, float] = {}
        # When each run's last pass ended, and how long it took.
        self._last: dict[Path, tuple[float, float]] = {}
        self._next = math.inf

    def after(self, run: Path, seconds: float) -> None:
        due = self._due[run] = min(self._due.get(run, math.inf), time.monotonic() + seconds)
        self._next = min(self._next, due)

    def changed(self, run: Path, *, only_written: bool) -> None:
        ended, took = self._last.get(run, (-math.inf, 0.0))
        rest = max(_BETWEEN_LOG_PASSES, 9 * took) if only_written else 0.0
        self.after(run, max(_GATHER, ended + rest - time.monotonic()))

    def passed(self, run: Path, took: float) -> None:
        self._last[run] = time.monotonic(), took

    def forget(self, run: Path) -> None:
        self._due.pop(run, None)
        self._last.pop(run, None)

    def is_due(self, run: Path) -> bool:
        return self._due.get(run, math.inf) <= time.monotonic()

    def take_due(self) -> list[Path]:
        now = time.monotonic()
        if now < self._next:
            return []
        due = sorted(run for run, at in self._due.items() if at <= now)
        for run in due:
            del self._due[run]
        self._next = min(self._due.values(), default=math.inf)
        return due

    def seconds_to_next(self) -> float:
        return self._next - time.monotonic()
