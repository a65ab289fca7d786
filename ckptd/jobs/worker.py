"""The entry points of a worker process. Only here, and in what this imports when it runs, is torch loaded."""

import multiprocessing
import os
import signal
import threading
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ckptd.averaging import together
from ckptd.jobs.protocol import Work
from ckptd.jobs.registry import KINDS
from ckptd.model.errors import CkptdError
from ckptd.model.jobs import Order, Outcome
from ckptd.model.run import Checkpoint
from ckptd.model.text import listed
from ckptd.store.homes import existing_home
from ckptd.store.run_directory import RunDirectory
from ckptd.system.libraries import step_out_to_load
from ckptd.system.priority import lower_priority


def settle_in() -> None:
    """Yield to the trainer, and arrange to die with the daemon."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    lower_priority()
    os.chdir("/")
    threading.Thread(target=_die_with_daemon, daemon=True).start()


def _die_with_daemon() -> None:
    if daemon := multiprocessing.parent_process():
        daemon.join()
        os._exit(1)


def _version(run: RunDirectory, checkpoint: Checkpoint) -> list[tuple[int, int, int]] | None:
    """Each file's inode, links and change time. None if it is not the checkpoint that was planned for."""
    statuses = [run.status(file.path) for file in checkpoint.files if run.has(file)]
    if len(statuses) < len(checkpoint.files):
        return None
    return [(status.st_ino, status.st_nlink, status.st_ctime_ns) for status in statuses if status]


def _same(before: list[tuple[int, int, int]] | None, after: list[tuple[int, int, int]] | None) -> bool:
    if before is None or after is None or len(before) != len(after):
        return False
    # The change time shows a file that was swapped out and back. A new hard link moves it too.
    return all(
        old == new or (old[0] == new[0] and old[1] != new[1]) for old, new in zip(before, after, strict=True)
    )


def open_order(order: Order) -> RunDirectory:
    run = Path(order.job.run)
    return RunDirectory(run, existing_home(run) or run, Path(order.root))


def perform(order: Order) -> Outcome:
    """Do one job. Nothing that it found counts if its inputs changed meanwhile."""
    step_out_to_load()
    try:
        with open_order(order) as run:
            before = os.open(".", os.O_PATH)
            try:
                if order.staging:
                    # Relative paths now lead into it, whatever is renamed or planted above.
                    with run.child(order.staging) as staging:
                        os.fchdir(staging.fd)
                return _together(run, order) if order.along else _guarded(run, order, Path())
            finally:
                os.fchdir(before)
                os.close(before)
    except (OSError, CkptdError) as error:
        return Outcome.of(error)


def _together(run: RunDirectory, order: Order) -> Outcome:
    def alone(order: Order) -> Outcome:
        try:
            # Only one staging directory can be the working directory. This path is as safe from renames.
            with run.child(order.staging) as staging:
                return _guarded(run, order, Path(f"/proc/self/fd/{staging.fd}"))
        except (OSError, CkptdError) as error:
            return Outcome.of(error)

    first, *along = (each.result() for each in together([partial(alone, each) for each in order.with_along]))
    return replace(first, along=tuple(along))


def _guarded(run: RunDirectory, order: Order, staging: Path) -> Outcome:
    job = order.job
    kind, work = KINDS[type(job)], Work(run, order, staging)
    before = [_version(run, checkpoint) for checkpoint in job.reads]
    outcome = Outcome()
    if None not in before:
        try:
            outcome = kind.perform(work, job)
        except Exception as error:
            outcome = Outcome.of(error)
    changed = [
        each for each, old in zip(job.reads, before, strict=True) if not _same(old, _version(run, each))
    ]
    if changed:
        names = listed(each.name for each in changed)
        health = {
            stamp: found
            for stamp, found in work.health.items()
            if all(stamp != each.stamp for each in changed)
        }
        return Outcome(
            error=f"{names} changed or vanished while it was read, so {kind.if_input_changed}",
            transient=True,
            health=health,
        )
    return replace(outcome, health=work.health, evaluations=work.evaluations)
