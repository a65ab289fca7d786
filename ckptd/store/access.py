"""Makes a staged file or directory ready to publish: the right permissions, and its bytes on the disk."""

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path


def tree(path: Path) -> Iterator[Path]:
    """The path and all below it."""
    yield path
    if path.is_dir() and not path.is_symlink():
        yield from path.rglob("*")


def _allowed(inputs: Iterable[os.stat_result], group: int) -> int:
    """The read and write bits that every input grants to the same people."""
    mode = 0o666
    for status in inputs:
        granted = status.st_mode
        if stat.S_ISDIR(granted):
            # Those who may not enter a directory cannot read what is in it.
            granted = (granted & 0o111) * 6
        if status.st_gid != group:
            granted &= ~0o070 | (granted & 0o007) << 3
        mode &= granted
    return mode


def finalise(staged: Path, inputs: Sequence[os.stat_result], group: int) -> None:
    """The result belongs to its inputs' owner and the run's group, and is no more readable than any input."""
    owners = {status.st_uid for status in inputs}
    owner = owners.pop() if len(owners) == 1 and os.geteuid() == 0 else -1
    for path in list(tree(staged)):
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        try:
            with suppress(PermissionError):
                os.fchown(fd, owner, group)
            status = os.fstat(fd)
            mode = _allowed(inputs, status.st_gid) | 0o600
            with suppress(PermissionError):
                os.fchmod(fd, mode | (mode & 0o444) >> 2 if stat.S_ISDIR(status.st_mode) else mode)
            # A quota may be enforced only here.
            os.fsync(fd)
        finally:
            os.close(fd)
