"""Runs jobs on a Slurm cluster. This is the daemon's side: `slurm_job` is the node's."""

import math
import os
import re
import shutil
import subprocess
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from ckptd.config.daemon import SbatchOptions, Workers
from ckptd.daemon.queue.executors import slurm_job
from ckptd.jobs.worker import open_order
from ckptd.model.errors import CkptdError, UsageError, explained
from ckptd.model.jobs import Order, Outcome
from ckptd.model.text import duration_text
from ckptd.store.files import records

COMMAND_TIMEOUT = 60.0
# A controller that has not answered for this long has lost its jobs.
LOST_AFTER = 1800.0
# The controller is asked often after a submission, and ever more rarely while the jobs last.
_ASK_AT_MOST_EVERY, _ASK_AT_LEAST_EVERY = 2.0, 60.0
_ASK_SHARE_OF_AGE = 1 / 5
# A result that another host wrote may show this much later than the job's end.
_RESULT_LAG = 10.0
_LOOK_FOR_RESULT_EVERY = 2.0
_MAX_LOG_BYTES = 10_000_000

_UNLISTED = "UNLISTED"
_INTERRUPTED = {
    "BOOT_FAIL": "lost its node",
    "CANCELLED": "was cancelled",
    "COMPLETED": "left no result",
    "DEADLINE": "missed its deadline",
    "FAILED": "died",
    "NODE_FAIL": "lost its node",
    "PREEMPTED": "was pre-empted",
    "TIMEOUT": "ran out of time: raise timeout in [{table}] if this repeats",
    _UNLISTED: "is no longer known to the cluster",
}
# Slurm accepts a job that is pending for one of these reasons, and then leaves it in the queue for good.
# Any other reason has `queue_timeout`.
_NEVER_CLEARS = re.compile(
    r"Partition(Time|Node)Limit|PartitionConfig|(Assoc|QOS)Max\w+Per(Job|Node)\w*|QOSMin\w+|MaxMemPerLimit"
    r"|DependencyNeverSatisfied|BadConstraints|Invalid(Account|QOS)|(Account|QOS)NotAllowed"
)
# Variables like these would change a job, hide it from squeue, or have scancel ask a question.
_VARIABLES = ("SBATCH_", "SQUEUE_", "SCANCEL_")
# Many sites set these for every user. They count only where the config is silent, since flags beat them.
_SITE_DEFAULTS = ("SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS")


class _Status(NamedTuple):
    state: str
    reason: str
    since: float


class _Controller:
    """Remembers what `squeue` last said of all our jobs. Unlike `sacct`, it needs no accounting."""

    def __init__(self, options: SbatchOptions) -> None:
        self._where = [f"--clusters={options['clusters']}"] if "clusters" in options else []
        # This maps each job's ticket to the time when this daemon first knew of it.
        self._followed: dict[str, float] = {}
        self._statuses: dict[str, _Status] = {}
        self._asked_at = -math.inf
        self._silent_since: float | None = None
        self._asking = False
        self._lock = threading.Lock()

    def run(self, *arguments: str, given: str = "") -> str:
        plain = {
            name: text
            for name, text in os.environ.items()
            if name in _SITE_DEFAULTS or not name.startswith(_VARIABLES)
        }
        try:
            return subprocess.run(
                [*arguments, *self._where],
                env=plain,
                input=given,
                capture_output=True,
                errors="replace",
                timeout=COMMAND_TIMEOUT,
                check=True,
            ).stdout
        except subprocess.CalledProcessError as error:
            raise CkptdError("; ".join(error.stderr.splitlines())) from None
        except (OSError, subprocess.TimeoutExpired):
            raise CkptdError(f"{arguments[0]} gave no answer") from None

    def status(self, ticket: str) -> _Status | None:
        now = time.monotonic()
        with self._lock:
            self._followed.setdefault(ticket, now)
            pause = (now - max(self._followed.values())) * _ASK_SHARE_OF_AGE
            pause = min(_ASK_AT_LEAST_EVERY, max(_ASK_AT_MOST_EVERY, pause))
            if not self._asking and now - self._asked_at > pause:
                self._asking = True
                threading.Thread(target=self._ask, args=[list(self._followed)], daemon=True).start()
            return self._statuses.get(ticket)

    def _ask(self, tickets: list[str]) -> None:
        """Only `tickets` were submitted early enough for the answer to say anything of them."""
        listing = None
        with suppress(CkptdError):
            listing = self.run(
                "squeue", "--noheader", "--all", "--states=all", f"--user={os.getuid()}", "--format=%i|%T|%r"
            )
        rows = {
            row[0]: row[1:] for line in (listing or "").splitlines() if len(row := line.split("|", 2)) == 3
        }
        with self._lock:
            now = self._asked_at = time.monotonic()
            self._asking = False
            self._silent_since = (self._silent_since or now) if listing is None else None
            for ticket in self._followed.keys() & tickets:
                if self._silent_since and now - max(self._silent_since, self._followed[ticket]) < LOST_AFTER:
                    continue
                state, reason = rows.get(ticket, (_UNLISTED, ""))
                before = self._statuses.get(ticket)
                since = before.since if before and before.state == state else now
                self._statuses[ticket] = _Status(state, reason, since)

    def forget(self, ticket: str) -> None:
        with self._lock:
            self._followed.pop(ticket, None)
            self._statuses.pop(ticket, None)

    def cancel(self, ticket: str) -> None:
        # A job that lives on finds its staging directory gone, and ends.
        with suppress(CkptdError):
            self.run("scancel", f"--user={os.getuid()}", ticket)


class SlurmExecutor:
    durable = True

    def __init__(self, workers: Workers) -> None:
        for name in ("sbatch", "squeue", "scancel"):
            if shutil.which(name) is None:
                raise UsageError(
                    f'executor = "slurm" needs {name}, which is not on the PATH: '
                    'run ckptd on a host that can submit jobs, or set executor = "local"'
                )
        self.capacity = workers.count
        self.timeout = workers.timeout
        self._options = workers.slurm
        self._table = workers.table
        self._queue_timeout = workers.queue_timeout
        self._controller = _Controller(workers.slurm)
        self._look_at: dict[str, float] = {}

    def submit(self, order: Order) -> str:
        request = records.encode(slurm_job.Request(order=order))
        with open_order(order) as run:
            run.write(f"{order.staging}/{slurm_job.REQUEST}", request)
        options = {
            "job-name": f"ckptd-{order.job.kind}",
            "cpus-per-task": order.threads,
            "ntasks": 1,
            "time": math.ceil(self.timeout / 60) or False,
            **self._options,
            "chdir": run.locate(order.staging),
            # Slurm would read the run's path as a pattern, so the script opens the log itself.
            "output": os.devnull,
            # The daemon retries by itself, with a fresh plan and a fresh staging directory.
            "no-requeue": True,
        }
        flags = [f"--{k}" if v is True else f"--{k}={v}" for k, v in options.items() if v is not False]
        try:
            answer = self._controller.run("sbatch", "--parsable", *flags, given=slurm_job.script(request))
        except CkptdError as error:
            raise CkptdError(f"Slurm did not take the job: {error}; check [{self._table}.slurm]") from None
        return answer.split()[-1].partition(";")[0]

    def poll(self, order: Order) -> Outcome | None:
        # The status comes first: a job that has ended by now has written all that it will.
        status = self._controller.status(order.ticket)
        if time.monotonic() < self._look_at.get(order.ticket, 0):
            return None
        self._look_at[order.ticket] = time.monotonic() + _LOOK_FOR_RESULT_EVERY
        outcome, last_words = None, ""
        try:
            with open_order(order) as run:
                if result := records.read(run, f"{order.staging}/{slurm_job.RESULT}", slurm_job.Result):
                    outcome = result.outcome
                elif status and status.state == "FAILED":
                    log = run.read(f"{order.staging}/{slurm_job.LOG}", _MAX_LOG_BYTES)
                    last_words = (
                        "its node cannot write to the run at this path" if log is None else _last_line(log)
                    )
        except (OSError, CkptdError) as error:
            last_words = explained(error)
        if outcome is None and status:
            outcome = self._without_result(order, status, last_words)
        if outcome:
            self._forget(order)
        return outcome

    def _forget(self, order: Order) -> None:
        self._look_at.pop(order.ticket, None)
        self._controller.forget(order.ticket)

    def _without_result(self, order: Order, status: _Status, last_words: str) -> Outcome | None:
        job = f"Slurm job {order.ticket}"
        if status.state == "OUT_OF_MEMORY":
            return Outcome(error=f"{job} ran out of memory: raise mem in [{self._table}.slurm]")
        if status.state == "PENDING" and (why := self._why_give_up(status)):
            self.cancel(order)
            return Outcome(error=f"{job} {why}")
        lagging = status.state in ("COMPLETED", _UNLISTED) and time.monotonic() - status.since < _RESULT_LAG
        if status.state not in _INTERRUPTED or lagging:
            return None
        words = f" ({last_words})" if last_words else ""
        return Outcome(
            error=f"{job} {_INTERRUPTED[status.state].format(table=self._table)}{words}", transient=True
        )

    def _why_give_up(self, pending: _Status) -> str:
        if _NEVER_CLEARS.fullmatch(pending.reason):
            too_long = "TimeLimit" in pending.reason or "Wall" in pending.reason
            fix = f"lower timeout in [{self._table}]" if too_long else f"check [{self._table}.slurm]"
            if pending.reason == "PartitionConfig":
                # Slurm says this of a job that is too long as well, until its scheduler has looked at it.
                fix += f", or lower timeout in [{self._table}]"
            return f"can never start ({pending.reason}): {fix}"
        if 0 < self._queue_timeout < time.monotonic() - pending.since:
            return (
                f"did not start within {duration_text(self._queue_timeout)} ({pending.reason}): "
                f"check [{self._table}.slurm], or raise queue_timeout in [{self._table}]"
            )
        return ""

    def cancel(self, order: Order) -> None:
        self._forget(order)
        self._controller.cancel(order.ticket)

    def rest(self) -> None:
        """It has no workers of its own."""

    def close(self) -> None:
        """Its jobs go on, for the next daemon to take up."""


def _last_line(log: bytes) -> str:
    return log.decode(errors="replace").strip().rpartition("\n")[2][:300]
