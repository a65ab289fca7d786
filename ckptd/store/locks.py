"""Who may change a run. `flock` works across hosts, and the kernel frees it when its holder dies."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from ckptd.model.layout import STATE
from ckptd.store.directory import Directory

_ACTING = f"{STATE}/lock"
_EDITING = f"{STATE}/edit.lock"


def _open(run: Directory, name: str) -> int:
    with run.child(STATE, create=True):
        status = run.status(name)
        # A copy made with hard links would share its lock with the original.
        if status and status.st_nlink > 1:
            run.delete(name)
        return run.open_file(name, os.O_RDWR | os.O_CREAT)


@contextmanager
def editing(run: Directory) -> Iterator[None]:
    """Held briefly around each change to the pins or the trash, by the daemon and by commands alike."""
    fd = _open(run, _EDITING)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def is_watched(run: Directory) -> bool:
    try:
        fd = run.open_file(_ACTING)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(fd)
    return False


class Lease:
    """Held by the one daemon that acts on a run, for as long as it does."""

    def __init__(self) -> None:
        self._fd: int | None = None

    def held(self, run: Directory) -> bool:
        """False too once the run, or its state, has been replaced under the daemon."""
        if self._fd is None:
            return False
        status = run.status(_ACTING)
        if status is None or not os.path.samestat(status, os.fstat(self._fd)):
            self.release()
        return self._fd is not None

    def acquire(self, run: Directory) -> bool:
        fd = _open(run, _ACTING)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._fd = fd
        except BlockingIOError:
            return False
        finally:
            if self._fd is None:
                os.close(fd)
        return True

    def release(self) -> None:
        if self._fd is not None:
            fd, self._fd = self._fd, None
            os.close(fd)
