"""Keeps two hosts from acting on one run where `flock` does not reach from one to the other.

The claim is one empty file, named after its holder. Taking it and renewing it are both a rename, which a file
server grants to only one of those who ask. A claim that is not renewed expires.
"""

import errno
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ckptd.model.layout import STATE
from ckptd.store.files.directory import TEMPORARY, Directory, unless_full
from ckptd.system.mounts import LockScope, lock_scope
from ckptd.system.processes import has_ended, process_id

_CLAIM = f"{STATE}/claim"
# A holder renews its claim before it acts, if it has not done so within this time.
_TRUSTED_FOR = 60.0
# The most time between two passes over a run, by its holder's scope. A claim expires after three of these.
RENEW_EVERY: dict[str, float] = {"local": 1800.0, "server": 300.0, "node": 300.0}


def _is_live(run: Directory, name: str, scope: LockScope, now: Callable[[], float] = time.time) -> bool:
    """Whether a claim's holder may still act, given that its `flock` is not seen from here."""
    theirs, _, process = name.rpartition(".")[0].partition(".")
    if theirs == scope != "node" or process == process_id() or has_ended(process):
        return False
    status = run.status(f"{_CLAIM}/{name}")
    return status is None or now() < status.st_ctime + 3 * RENEW_EVERY.get(theirs, RENEW_EVERY["node"])


def is_claimed(run: Directory) -> bool:
    return any(_is_live(run, name, lock_scope(run.path)) for name in run.names(_CLAIM))


def may_be_held_by(run: Directory, pid: int) -> bool:
    """True too if there is no claim to tell by."""
    return all(name.rpartition(".")[0].endswith(f"-{pid}") for name in run.names(_CLAIM))


def _server_time(run: Directory) -> float:
    """The clock that dated the claim, which this host's may be ahead of. Reading it costs a write."""
    with run.child(_CLAIM) as claim:
        os.utime(claim.fd)
        return os.fstat(claim.fd).st_ctime


def _now() -> float:
    """Unlike the monotonic clock, this one counts the time for which the machine was suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Claim:
    def __init__(self) -> None:
        self.scope: LockScope = "local"
        self._name = ""
        self._directory = Path()
        self._renewed_at = 0.0

    def take(self, run: Directory, has_flock: bool) -> bool:
        """The caller holds the `flock`, unless the file system has none."""
        self.scope = lock_scope(run.path) if has_flock else "node"
        names = run.names(_CLAIM)
        for clock in (time.time, lambda: _server_time(run)):
            if any(_is_live(run, name, self.scope, clock) for name in names):
                return False
        return self._move(run, names[0] if names else "")

    def held(self, run: Directory) -> bool:
        if self._name and _now() - self._renewed_at > _TRUSTED_FOR:
            # On a disk so full that this fails, nobody else can take the claim either.
            with unless_full():
                self._move(run, self._name)
        return bool(self._name)

    def _move(self, run: Directory, old: str) -> bool:
        started, new = _now(), f"{self.scope}.{process_id()}.{os.urandom(4).hex()}"
        try:
            if old:
                with run.child(_CLAIM) as claim:
                    os.utime(old, dir_fd=claim.fd, follow_symlinks=False)
                    claim.move(old, claim, new, durable=False)
            elif self.scope == "local":
                _make_in_place(run, new)
            else:
                _make(run, new)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST, errno.ESTALE):
                raise
            new = ""
        self._name, self._renewed_at = new, started
        with run.child(_CLAIM if new else STATE) as place:
            self._directory = place.path
        return bool(new)

    def give_up(self) -> None:
        if self._name:
            with suppress(OSError):
                os.unlink(self._directory / self._name)
        self._name = ""


def _make_in_place(run: Directory, name: str) -> None:
    """The `flock` keeps this host's daemons out. Another host's `_make` fails once the file is there.

    If that came first, this directory either holds its claim or has been replaced, and takes no new file.
    """
    with run.child(_CLAIM, create=True) as claim:
        if claim.names():
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        os.close(claim.open_file(name, os.O_WRONLY | os.O_CREAT))


def _make(run: Directory, name: str) -> None:
    """A directory can be renamed over an empty one, and not over one that holds another's claim."""
    temporary = f"{STATE}/.{os.urandom(6).hex()}{TEMPORARY}"
    try:
        with run.child(temporary, create=True) as directory:
            os.close(directory.open_file(name, os.O_WRONLY | os.O_CREAT))
        run.move(temporary, run, _CLAIM, durable=False)
    except OSError:
        run.delete(temporary)
        raise
