"""Where jobs run. The queue knows an executor only through this protocol."""

from typing import Protocol

from ckptd.model.jobs import Order, Outcome


class Executor(Protocol):
    # How many jobs it takes at once.
    capacity: int
    # The time limit of one job, in seconds.
    timeout: float
    # Its jobs go on when the daemon stops. Their orders are recorded, and the next daemon polls them.
    durable: bool

    def submit(self, order: Order) -> str:
        """Start `worker.perform(order)`, and return a ticket. Raises CkptdError if it cannot."""

    def poll(self, order: Order) -> Outcome | None:
        """The outcome of the job with `order.ticket`, or None while it is queued or running. Never blocks."""

    def cancel(self, order: Order) -> None: ...

    def rest(self) -> None:
        """Called now and then, so that workers with nothing to do can exit."""

    def close(self) -> None: ...
