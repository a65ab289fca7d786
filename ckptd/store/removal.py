"""Carries out a plan's removals, each after one last look at the disk."""

import fcntl
import os
import signal
import sys
from contextlib import suppress

from ckptd.model.plan import Decision
from ckptd.model.run import Checkpoint
from ckptd.store import pins
from ckptd.store.directory import Directory


def is_unchanged(run: Directory, checkpoint: Checkpoint) -> bool:
    now = {
        (file.path, file.size, file.mtime_ns) for member in checkpoint.members for file in run.files(member)
    }
    return now == {(file.path, file.size, file.mtime_ns) for file in checkpoint.files}


def obstacle(run: Directory, decision: Decision) -> str:
    """Why the removal must not happen after all, if so. The caller holds `locks.editing`."""
    checkpoint = decision.checkpoint
    if checkpoint.name in pins.read(run):
        return "it has been pinned"
    if not is_unchanged(run, checkpoint):
        return "it has changed"
    for other in decision.instead:
        if not all(map(run.has, other.files)):
            return f"{other.name}, which stays in its place, has changed or is gone"
    # A reader keeps an open file through a rename, but would not find the next one.
    if len(checkpoint.files) > 1 and any(_is_open(run, file.path) for file in checkpoint.files):
        return "another process is reading it"
    return ""


def _is_open(run: Directory, path: str) -> bool:
    """Linux refuses a write lease on a file that anyone else has open. False where leases cannot be had."""
    if sys.platform != "linux":
        return False
    with suppress(PermissionError):
        fd = run.open_file(path)
        try:
            # An open in this instant signals the holder, and the default signal would kill it.
            fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except BlockingIOError:
            return True
        except OSError:
            return False
        finally:
            os.close(fd)
    return False
