"""Runs jobs in processes on this host."""

import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from pebble import CONSTS, ProcessExpired, ProcessPool

from ckptd.config.daemon import Workers
from ckptd.jobs import worker
from ckptd.model.jobs import Order, Outcome
from ckptd.model.text import duration_text

IDLE_WORKER_EXITS_AFTER = 60.0
# A worker outlives SIGTERM, so pebble need not wait before it sends SIGKILL.
CONSTS.term_timeout = 0


class LocalExecutor:
    """Each worker is a pool of one, so that one that hangs can be left behind without holding up the rest."""

    durable = False

    def __init__(self, workers: Workers, on_done: Callable[[], None]) -> None:
        self.capacity = workers.count
        self.timeout = workers.timeout
        self._table = workers.table
        self._on_done = on_done
        self._idle: list[tuple[ProcessPool, float]] = []
        self._busy: dict[str, tuple[ProcessPool, Future[Outcome]]] = {}
        self._lock = threading.Lock()

    def submit(self, order: Order) -> str:
        with self._lock:
            pool = self._idle.pop()[0] if self._idle else None
            if pool is not None and not pool.active:
                _stop(pool)
            if pool is None or not pool.active:
                # Python cannot start a worker from a directory that is gone, as a deleted run is.
                try:
                    os.getcwd()
                except FileNotFoundError:
                    os.chdir("/")
                # A forked worker would inherit the runs' locks.
                spawn = multiprocessing.get_context("spawn")
                pool = ProcessPool(max_workers=1, initializer=worker.settle_in, context=spawn)
            future = pool.schedule(worker.perform, args=[order], timeout=self.timeout or None)
            ticket = os.urandom(4).hex()
            self._busy[ticket] = pool, future
        future.add_done_callback(lambda _: self._on_done())
        return ticket

    def poll(self, order: Order) -> Outcome | None:
        with self._lock:
            pool, future = self._busy[order.ticket]
            if not future.done():
                return None
            del self._busy[order.ticket]
            self._idle.append((pool, time.monotonic()))
        try:
            return future.result()
        except TimeoutError:
            return Outcome(
                error=f"it took over {duration_text(self.timeout)}: raise timeout in [{self._table}]"
            )
        except ProcessExpired as death:
            return Outcome(error=f"its worker died with status {death.exitcode}", transient=True)
        except Exception as error:
            # One that dies before it has taken the job breaks its pool instead.
            return Outcome(error=f"its worker died: {error}", transient=True)

    def cancel(self, order: Order) -> None:
        with self._lock:
            pool, _ = self._busy.pop(order.ticket)
        _stop(pool)

    def rest(self) -> None:
        with self._lock:
            since = time.monotonic() - IDLE_WORKER_EXITS_AFTER
            tired = [pool for pool, last_used in self._idle if last_used < since]
            self._idle = self._idle[len(tired) :]
        for pool in tired:
            _stop(pool)

    def close(self) -> None:
        with self._lock:
            pools = [pool for pool, _ in (*self._idle, *self._busy.values())]
            self._idle = []
        for pool in pools:
            pool.stop()  # type: ignore[no-untyped-call]
        for pool in pools:
            _stop(pool)


def _stop(pool: ProcessPool) -> None:
    pool.stop()  # type: ignore[no-untyped-call]
    pool.join()
