"""The directories that commands work in beside the daemon, and the cleaning of those that they leave."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ckptd.model.layout import STATE
from ckptd.store.files import locks
from ckptd.store.files.directory import Directory

_SCRATCH = f"{STATE}/scratch"
LOCK = "lock"


def _lock(name: str) -> locks.LongLock:
    return locks.LongLock(f"{_SCRATCH}/{name}/lock")


@contextmanager
def scratch(run: Directory) -> Iterator[Path]:
    """It is deleted afterwards. So is any that a command left when it was killed."""
    name = os.urandom(8).hex()
    lock = _lock(name)
    with locks.editing(run), run.child(_SCRATCH, create=True) as all_of_them:
        clean(run)
        os.mkdir(name, 0o700, dir_fd=all_of_them.fd)
        lock.acquire(run)
    try:
        yield all_of_them.path / name
    finally:
        with locks.editing(run):
            # NFS cannot delete a directory that holds an open file.
            lock.release()
            run.delete(f"{_SCRATCH}/{name}")


def clean(run: Directory) -> None:
    """Delete what commands left when they were killed. The caller holds `locks.editing`."""
    for name in run.names(_SCRATCH):
        # Another user's is closed to this one.
        with suppress(PermissionError):
            if (unused := _lock(name)).acquire(run):
                unused.release()
                run.delete(f"{_SCRATCH}/{name}")


def discard(run: Directory, relative: str) -> None:
    """A crash leaves no half of the directory in its place. The caller holds `locks.editing`."""
    run.move(relative, run, moved := f"{_SCRATCH}/{os.urandom(8).hex()}")
    run.delete(moved)


def _locked(directory: Directory, relative: str) -> int:
    while True:
        # The process that had the lock deletes it, and the directory that it is in.
        with suppress(FileNotFoundError):
            with directory.child(relative, create=True) as staging:
                fd = staging.open_file(LOCK, os.O_RDWR | os.O_CREAT)
            locks.flock(fd, fcntl.LOCK_EX)
            if (status := directory.status(f"{relative}/{LOCK}")) and os.path.samestat(status, os.fstat(fd)):
                return fd
            os.close(fd)
        os.stat(directory.path)


@contextmanager
def staging_in(directory: Directory, relative: str) -> Iterator[Directory]:
    """One process at a time has it, as each rank of a job may fetch. It outlives only a failure."""
    with open(_locked(directory, relative), "rb"), directory.child(relative) as staging:
        yield staging
        for name in sorted(staging.names(), key=lambda name: name == LOCK):
            staging.delete(name)
    with suppress(OSError), directory.parent_of(relative) as (parent, name):
        os.rmdir(name, dir_fd=parent.fd)
