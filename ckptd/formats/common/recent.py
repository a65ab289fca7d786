"""What this thread remembers of the files that it read last, since a run's next save is usually like them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# These count the pickles' bytes. Their trees take about fifteen times as much memory.
_BYTES_AT_REST, _BYTES_IN_A_SCAN = 1 << 19, 8 << 20
# A save may be made of several files.
_MAX_KEPT = 4


class Recent(threading.local):
    def __init__(self) -> None:
        # Each has a `size`. The latest comes first.
        self.patterns: list[Any] = []
        self.max_bytes = _BYTES_AT_REST

    def keep(self, patterns: list[Any]) -> None:
        self.patterns = [each for each in patterns if each.size <= self.max_bytes][:_MAX_KEPT]
        while sum(each.size for each in self.patterns) > self.max_bytes:
            self.patterns.pop()


recent = Recent()


@contextmanager
def scanning() -> Iterator[None]:
    """A large model's structure is remembered only until its run's saves are read."""
    recent.max_bytes = _BYTES_IN_A_SCAN
    try:
        yield
    finally:
        recent.max_bytes = _BYTES_AT_REST
        recent.keep(recent.patterns)
