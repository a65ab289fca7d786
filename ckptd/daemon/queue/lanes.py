"""The lanes of the queue. Each has workers of its own, so that one kind of slow work holds up no other."""

from collections.abc import Callable

from ckptd.config.daemon import Workers
from ckptd.daemon.queue.executors.local import LocalExecutor
from ckptd.daemon.queue.executors.protocol import Executor


def on_this_host(workers: Workers, count: int = 1) -> Workers:
    return workers.model_copy(update={"executor": "local", "count": count})


# By `Job.lane`: the lane's settings, given those of `[workers]`.
LANES: dict[str, Callable[[Workers], Workers]] = {
    # Retention waits for these jobs, so they never wait in a cluster's queue.
    "checks": on_this_host,
    "averages": lambda workers: workers,
    "evaluations": Workers.for_evaluations,
    # One at a time, so that `bandwidth` holds. A slow link may need any time, and each request has a limit.
    "uploads": lambda workers: on_this_host(workers).model_copy(update={"timeout": 0.0}),
}


def executors_for(workers: Workers, on_done: Callable[[], None]) -> dict[str, Executor]:
    """A lane starts no process until it has a job."""
    return {lane: _executor(settings(workers), on_done) for lane, settings in LANES.items()}


def _executor(workers: Workers, on_done: Callable[[], None]) -> Executor:
    if workers.executor == "slurm":
        from ckptd.daemon.queue.executors.slurm import SlurmExecutor

        return SlurmExecutor(workers)
    return LocalExecutor(workers, on_done)


def resize(executors: dict[str, Executor], workers: Workers) -> None:
    """Apply the settings that may change while the daemon runs."""
    for lane, executor in executors.items():
        settings = LANES[lane](workers)
        executor.capacity, executor.timeout = settings.count, settings.timeout


def fixed_settings(workers: Workers) -> list[object]:
    """The settings that change only at a start."""
    lanes = (settings(workers) for settings in LANES.values())
    return [(each.executor, each.slurm, each.queue_timeout) for each in lanes]
