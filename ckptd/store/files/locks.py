"""Who may change a run. The kernel frees an `flock` when its holder dies. A `Claim` covers other hosts."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from ckptd.model.layout import STATE
from ckptd.store.files.claim import Claim, is_claimed
from ckptd.store.files.directory import Directory

_ACTING = f"{STATE}/lock"
_STANDING_BY = f"{STATE}/standby.lock"
_EDITING = f"{STATE}/edit.lock"
# Lustre with `noflock`, NFS with no lock service, some FUSE mounts, and Cray DVS with its ENOTSUPP.
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL, 524)


def _open(run: Directory, name: str) -> int:
    with run.child(STATE, create=True):
        status = run.status(name)
        # A copy made with hard links would share its lock with the original.
        if status and status.st_nlink > 1:
            run.delete(name)
        return run.open_file(name, os.O_RDWR | os.O_CREAT)


def flock(fd: int, operation: int) -> bool:
    """False where the file system has no such locks, which leaves the claim to keep daemons apart."""
    try:
        fcntl.flock(fd, operation)
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise
        return False
    return True


@contextmanager
def editing(run: Directory) -> Iterator[None]:
    """Held briefly around each change to the pins or the trash, by the daemon and by commands alike."""
    fd = _open(run, _EDITING)
    try:
        flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def is_watched(run: Directory) -> bool:
    return _is_locked(run, _ACTING) or is_claimed(run)


def has_standby(run: Directory) -> bool:
    return _is_locked(run, _STANDING_BY)


def _is_locked(run: Directory, name: str) -> bool:
    try:
        fd = run.open_file(name)
    except FileNotFoundError:
        return False
    try:
        flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(fd)
    return False


class LongLock:
    """Held by one daemon, for as long as it has a role in a run. By default the role is to stand by."""

    def __init__(self, name: str = _STANDING_BY) -> None:
        self._name = name
        self._fd: int | None = None
        self._is_locked = False

    def held(self, run: Directory) -> bool:
        """False too once the run, or its state, has been replaced under the daemon."""
        if self._fd is None:
            return False
        status = run.status(self._name)
        if status is None or not os.path.samestat(status, os.fstat(self._fd)):
            self.release()
        return self._fd is not None

    def acquire(self, run: Directory) -> bool:
        fd = _open(run, self._name)
        try:
            self._is_locked = flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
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


class Lease(LongLock):
    """Held by the one daemon that acts on a run."""

    def __init__(self) -> None:
        super().__init__(_ACTING)
        self.claim = Claim()

    def held(self, run: Directory) -> bool:
        if super().held(run) and not self.claim.held(run):
            self.release()
        return self._fd is not None

    def acquire(self, run: Directory) -> bool:
        claimed = False
        try:
            claimed = super().acquire(run) and self.claim.take(run, self._is_locked)
        finally:
            if not claimed:
                self.release()
        return claimed

    def release(self) -> None:
        self.claim.give_up()
        super().release()
