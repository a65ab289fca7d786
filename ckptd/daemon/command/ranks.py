"""Lets the ranks of one job, each with its own `ckptd run`, agree on the checkpoint to resume from.

They meet at a hidden file above the directory, which itself may not exist yet. The locks on it are POSIX
locks, which reach other hosts on more file systems than `flock` does.
"""

import fcntl
import os
import time
import zlib
from contextlib import suppress
from pathlib import Path

# The byte that a rank locks while it decides, and the byte that all ranks lock while their commands run.
_DECIDING, _RUNNING = 0, 1
# A rank that starts later than this after the first has been restarted, and the training has gone on since.
_START_TOGETHER_WITHIN = 600.0
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "JOB_COMPLETION_INDEX")


def is_first_rank() -> bool:
    """True too if no launcher has numbered this process."""
    return next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0") == "0"


def _open_record(directory: Path) -> tuple[Path | None, int]:
    """The one that another rank has made, or else a new one in the nearest directory that takes it."""
    name = f".ckptd-ranks-{os.geteuid()}-{zlib.crc32(os.fsencode(directory)):08x}"
    places = [each / name for each in directory.parents]
    # An earlier rank may have made its record before its command made the nearer directories.
    writable = [each for each in places if os.access(each.parent, os.W_OK)]
    for path in sorted(writable, key=lambda each: not os.path.lexists(each)):
        with suppress(OSError):
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            if os.fstat(fd).st_uid == os.geteuid():
                return path, fd
            os.close(fd)
    return None, os.memfd_create("ranks")


class Ranks:
    def __init__(self, directory: Path) -> None:
        """Waits while another rank decides."""
        while True:
            self._path, self._fd = _open_record(directory)
            self._lock(_DECIDING, fcntl.LOCK_EX)
            # The last rank of an earlier job may have deleted it meanwhile.
            if self._path is None or os.fstat(self._fd).st_nlink:
                break
            os.close(self._fd)
        # No other rank's command runs, so nothing is being written.
        self.is_alone = self._lock(_RUNNING, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if self.is_alone:
            os.ftruncate(self._fd, 0)

    def _lock(self, byte: int, operation: int) -> bool:
        """On a file system with no locks, each rank takes itself for the only one."""
        try:
            fcntl.lockf(self._fd, operation, 1, byte)
        except OSError as error:
            return not isinstance(error, BlockingIOError | PermissionError)
        return True

    @property
    def decision(self) -> str | None:
        """The path to resume from, which is empty if there is none. None if it is still to be decided."""
        path, _, when = os.fsdecode(os.pread(self._fd, 1 << 16, 0)).partition("\0")
        return path if when and time.time() - float(when) < _START_TOGETHER_WITHIN else None

    def decide(self, path: str) -> None:
        # The zero byte also keeps a scan from taking the record for a pointer to the checkpoint.
        os.ftruncate(self._fd, os.pwrite(self._fd, os.fsencode(f"{path}\0{time.time()}"), 0))

    def start(self) -> None:
        self._lock(_RUNNING, fcntl.LOCK_SH)
        self._lock(_DECIDING, fcntl.LOCK_UN)

    def leave(self) -> bool:
        """Returns whether this rank was the last."""
        # Another rank that leaves holds the lock for an instant. One that fetches must not hold this one up.
        deadline = time.monotonic() + 1.0
        while (
            not (is_last := self._lock(_DECIDING, fcntl.LOCK_EX | fcntl.LOCK_NB))
            and time.monotonic() < deadline
        ):
            time.sleep(0.01)
        is_last = is_last and self._lock(_RUNNING, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if is_last and self._path:
            with suppress(OSError):
                self._path.unlink()
        os.close(self._fd)
        return is_last
