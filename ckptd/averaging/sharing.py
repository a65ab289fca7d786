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
    def __init__(self, members: int) -> None:
        self._members = members
        self._waiting: list[_Waiting] = []
        self._turn = threading.Condition()

    def run(self, operation: Callable[[], T]) -> T:
        with self._turn:
            _current.group = self
            try:
                return operation()
            finally:
                _current.group = None
                self._members -= 1
                self._turn.notify_all()

    def join(self, own: _Waiting) -> bool:
        """Whether a shared pass has served these requests."""
        self._waiting.append(own)
        self._turn.wait_for(lambda: own.succeeded is not None or len(self._waiting) == self._members)
        if own.succeeded is None:
            waiting, self._waiting = self._waiting, []
            for each in waiting:
                each.succeeded = False
            self._turn.notify_all()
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
    from concurrent.futures import ThreadPoolExecutor

    group = _Group(len(operations))
    with ThreadPoolExecutor(len(operations)) as pool:
        return [pool.submit(group.run, operation) for operation in operations]


def served(
    make: Callable[[], list[Request]], threads: int = 1, report: Callable[[float], None] = lambda _: None
) -> list[Request]:
    """The requests that `make` gives, after a pass: a shared one inside `together`, or else their own."""
    group: _Group | None = getattr(_current, "group", None)
    if group and group.join(_Waiting(requests := make(), threads, report)):
        return requests
    passes.perform(requests := make(), threads, report)
    return requests
