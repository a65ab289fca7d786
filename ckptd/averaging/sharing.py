"""Lets several averages and health checks share one read of the inputs that they have in common.

Each runs as it would alone, on a thread of its own, but only one at a time. One that is ready for its pass
waits until all the others are too, or have ended. Then one pass serves them all.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct

from ckptd.averaging import passes
from ckptd.averaging.requests import Request
from ckptd.system.collector import collector_paused

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")
_current = threading.local()


class _Waiting(Struct):
    requests: Sequence[Request]
    threads: int
    report: Callable[[float], None]
    # None until the shared pass has ended.
    succeeded: bool | None = None


class _Group:
    """Only the member that holds `turn` runs."""

    def __init__(self) -> None:
        self._members = 1
        self._waiting: list[_Waiting] = []
        self.turn = threading.Condition()

    def run(self, operations: Sequence[Callable[[], T]]) -> "list[Future[T]]":
        """The calling member gives its place to these until they have all ended."""
        from concurrent.futures import ThreadPoolExecutor

        left = len(operations)

        def member(operation: Callable[[], T]) -> T:
            nonlocal left
            with self.turn:
                _current.group = self
                try:
                    return operation()
                finally:
                    _current.group = None
                    left -= 1
                    self._members -= bool(left)
                    self.turn.notify_all()

        self._members += left - 1
        with ThreadPoolExecutor(left) as pool:
            futures = [pool.submit(member, operation) for operation in operations]
            self.turn.wait_for(lambda: not left)
        return futures

    def join(self, own: _Waiting) -> bool:
        """Whether a shared pass has served these requests."""
        self._waiting.append(own)
        self.turn.wait_for(lambda: own.succeeded is not None or len(self._waiting) == self._members)
        if own.succeeded is None:
            waiting, self._waiting = self._waiting, []
            for each in waiting:
                each.succeeded = False
            self.turn.notify_all()
            # A fault belongs to only some of them. Each finds its own when it tries again alone.
            with suppress(Exception):
                if len(waiting) > 1:
                    _perform_for(waiting)
        return bool(own.succeeded)


def _perform_for(waiting: Sequence[_Waiting]) -> None:
    def report(share: float) -> None:
        for each in waiting:
            each.report(share)

    requests = [request for each in waiting for request in each.requests]
    passes.perform(requests, max(each.threads for each in waiting), report, are_shared=True)
    for each in waiting:
        each.succeeded = True


def together(operations: Sequence[Callable[[], T]]) -> "list[Future[T]]":
    """Run them all to their ends. Each has the result, or the error, that it would have had alone."""
    group: _Group | None = getattr(_current, "group", None)
    if group:
        return group.run(operations)
    group = _Group()
    with group.turn:
        return group.run(operations)


def served(
    make: Callable[[], list[Request]], threads: int = 1, report: Callable[[float], None] = lambda _: None
) -> list[Request]:
    """The requests that `make` gives, after a pass: a shared one inside `together`, or else their own."""
    make = collector_paused()(make)
    group: _Group | None = getattr(_current, "group", None)
    if group and group.join(_Waiting(requests := make(), threads, report)):
        return requests
    passes.perform(requests := make(), threads, report)
    return requests
