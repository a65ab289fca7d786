"""The private directories that workers write to, and the records of jobs that outlive a daemon."""

import os
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ckptd.model.errors import CkptdError
from ckptd.model.jobs import Order
from ckptd.model.layout import STATE
from ckptd.store.files import records
from ckptd.store.files.directory import Directory
from ckptd.store.files.run_directory import RunDirectory

STAGING = f"{STATE}/staging"
# Inside a job's staging directory. The first is a directory, which holds the average under its own name.
STAGED_OUTPUT = "output"
STAGED_ACCUMULATOR = "accumulator"
STAGED_COPY = "copy"
PROGRESS = "progress"
_ORDER = "order.json"


def _make(base: Directory, name: str) -> None:
    with base.child(STAGING, create=True) as staging:
        # These stay the daemon's own, so that nobody can plant a link where a worker will write.
        os.mkdir(name, 0o700, dir_fd=staging.fd)
        with staging.child(name) as private:
            os.mkdir(STAGED_OUTPUT, 0o700, dir_fd=private.fd)


def prepare(run: RunDirectory, order: Order) -> Order:
    job = order.job
    name = os.urandom(8).hex()
    order = replace(order, staging=f"{STAGING}/{name}")
    try:
        _make(run, name)
        if job.output:
            with run.output_directory(Path(job.output).parent, create=True) as place:
                # A rename cannot cross file systems, so an average is staged where it is published.
                if not place.path.is_relative_to(run.home_path):
                    order = replace(order, output_dir=str(place.path))
                    record(run, order)
                    _make(place, name)
    except BaseException:
        discard(run, order)
        raise
    return order


def record(run: Directory, order: Order) -> None:
    """So that the next daemon can take the job up, or clean up after it."""
    records.write(run, f"{order.staging}/{_ORDER}", order)


def discard(run: Directory, order: Order) -> None:
    if order.output_dir:
        with suppress(FileNotFoundError), Directory.open(Path(order.output_dir)) as place:
            place.delete(order.staging)
    if order.staging:
        run.delete(order.staging)


def recorded(run: Directory) -> list[Order]:
    """The orders that this user's daemons recorded for this run at this path."""
    orders = []
    for name in run.names(STAGING):
        with suppress(CkptdError, PermissionError):
            status = run.status(f"{STAGING}/{name}")
            order = records.read(run, f"{STAGING}/{name}/{_ORDER}", Order)
            ours = status is not None and status.st_uid == os.geteuid() and not status.st_mode & 0o022
            if order and ours and (order.job.run, order.staging) == (str(run.path), f"{STAGING}/{name}"):
                orders.append(order)
    return orders


def clean(run: Directory, keep: list[Order]) -> None:
    """Delete what earlier daemons left, but for the jobs that are taken up."""
    for order in recorded(run):
        if order not in keep:
            discard(run, order)
    for name in run.names(STAGING):
        if all(order.staging != f"{STAGING}/{name}" for order in keep):
            # Another user's daemon may have left it.
            with suppress(PermissionError):
                run.delete(f"{STAGING}/{name}")
