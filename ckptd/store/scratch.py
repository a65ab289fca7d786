"""A private directory in a run's state, for a command that works beside the daemon."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptd.model.layout import STATE
from ckptd.store.files import locks
from ckptd.store.files.directory import Directory

_SCRATCH = f"{STATE}/scratch"


def _lock(name: str) -> locks.LongLock:
    return locks.LongLock(f"{_SCRATCH}/{name}/lock")


@contextmanager
def scratch(run: Directory) -> Iterator[Path]:
    """It is deleted afterwards. So is any that a command left when it was killed."""
    name = os.urandom(8).hex()
    lock = _lock(name)
    with locks.editing(run), run.child(_SCRATCH, create=True) as all_of_them:
        for other in all_of_them.names():
            # Another user's is closed to this one.
            with suppress(PermissionError):
                if (unused := _lock(other)).acquire(run):
                    unused.release()
                    all_of_them.delete(other)
        os.mkdir(name, 0o700, dir_fd=all_of_them.fd)
        lock.acquire(run)
    try:
        yield all_of_them.path / name
    finally:
        with locks.editing(run):
            # NFS cannot delete a directory that holds an open file.
            lock.release()
            run.delete(f"{_SCRATCH}/{name}")
