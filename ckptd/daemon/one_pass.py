"""What `watch --once` does, on the caller's thread: with no workers, signal handlers or log."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from ckptd.config.roots import Root
from ckptd.daemon.events import Events, Level
from ckptd.daemon.queue.jobs import Queue
from ckptd.daemon.queue.lanes import LANES
from ckptd.daemon.watch.reconciler import Shared
from ckptd.daemon.watch.watcher import Watcher
from ckptd.jobs import worker
from ckptd.model.jobs import Order, Outcome
from ckptd.system.processes import allow_open_files

OnEvent = Callable[[Level, str, Mapping[str, Any]], None]


class _Unlogged(Events):
    def __init__(self, on_event: OnEvent) -> None:
        super().__init__()
        self._on_event = on_event

    def emit(self, level: Level, name: str, /, **fields: Any) -> None:
        self._on_event(level, name, fields)

    def trace(self, error: Exception) -> None:
        pass


class _InLine:
    """An executor that does a job when it is asked for the outcome."""

    capacity, timeout, durable = 1, 0.0, False

    def __init__(self) -> None:
        self.wake: Callable[[], None] = lambda: None
        self._is_new = False

    def submit(self, order: Order) -> str:
        self._is_new = True
        return "in line"

    def poll(self, order: Order) -> Outcome | None:
        self.wake()
        # The queue asks at once whether it may start the next job. This one must be committed first.
        is_new, self._is_new = self._is_new, False
        return None if is_new else worker.perform(order)

    def cancel(self, order: Order) -> None:
        pass

    def rest(self) -> None:
        pass

    def close(self) -> None:
        pass


def one_pass(roots: Sequence[Root], threads: int, on_event: OnEvent) -> Iterator[Watcher]:
    """Yields the watcher of each root once it has nothing left to do."""
    allow_open_files()
    executor = _InLine()
    queue = Queue(dict.fromkeys(LANES, executor), threads, lambda _: False)
    shared = Shared(queue, _Unlogged(on_event), dry_run=False, once=True, poll=False)
    for root in roots:
        with closing(Watcher(root, shared)) as watcher:
            executor.wake = watcher.wake
            watcher.run()
        yield watcher
