"""The clock of the daemon's timers, and of settling. Tests move it forward in place of waiting.

A file's times come from the kernel, so they are compared with `time.time`, which does not move with this.
"""

import threading
import time


def now() -> float:
    return time.time()


def monotonic() -> float:
    return time.monotonic()


def wait(seconds: float, until: threading.Event | None = None) -> None:
    """Returns early if `until` is set."""
    (until or threading.Event()).wait(seconds)
