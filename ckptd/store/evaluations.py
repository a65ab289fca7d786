"""The run's record of evaluations, one JSON object a line. Workers and commands alike append to it."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ckptd.model.errors import CkptdError, NewerStateError
from ckptd.model.evaluation import Evaluation
from ckptd.model.layout import STATE
from ckptd.store import journal
from ckptd.store.files import locks, records
from ckptd.store.files.directory import Directory, unless_full

EVALUATIONS = f"{STATE}/evaluations.jsonl"
# Whoever evaluates a model locks one byte of this empty file, so no lock is ever left to clean up.
_IN_PROGRESS = f"{STATE}/evaluating.lock"
# Old NFS servers take no larger offsets.
_LOCKABLE_BYTES = 1 << 30


class EvaluationReader:
    """Each read parses only what has been appended since the last."""

    def __init__(self) -> None:
        self._lines = journal.Appended(EVALUATIONS)
        self._found: tuple[Evaluation, ...] = ()

    def read(self, run: Directory) -> tuple[Evaluation, ...]:
        """Oldest first. A line that cannot be read is left out, which costs only another evaluation."""
        data, is_start = self._lines.read(run)
        self._found = (*(() if is_start else self._found), *_parse(data, run.path / EVALUATIONS))
        return self._found


def _parse(data: bytes, origin: Path) -> Iterator[Evaluation]:
    for line in data.splitlines():
        try:
            yield records.decode(line, Evaluation, origin)
        except NewerStateError:
            raise
        except CkptdError:
            continue


def append(run: Directory, evaluation: Evaluation) -> None:
    """A full disk loses the record, and nothing else."""
    # Over NFS, two hosts that append at once would overwrite each other.
    with unless_full(), locks.editing(run):
        journal.append_to(run, EVALUATIONS, evaluation)


@contextmanager
def evaluating(run: Directory, key: str) -> Iterator[None]:
    """Waits while another process evaluates the same model with the same command."""
    with ExitStack() as stack:
        with unless_full():
            fd = run.open_file(_IN_PROGRESS, os.O_RDWR | os.O_CREAT)
            stack.callback(os.close, fd)
            _lock_byte(fd, int(key, 16) % _LOCKABLE_BYTES)
        yield


def _lock_byte(fd: int, offset: int) -> None:
    """On a file system with no locks, the worst outcome is that a model is evaluated twice."""
    try:
        fcntl.lockf(fd, fcntl.LOCK_EX, 1, offset)
    except OSError as error:
        if error.errno not in locks.NO_LOCKS:
            raise
