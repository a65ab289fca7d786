"""Adds up the sizes of the files below some directories."""

import os
import stat
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

# Files of this size are listed by name.
LARGE_BYTES = 1_000_000


@dataclass(slots=True)
class Tally:
    # The bytes of the files that have one name, and the device, inode and size of each that has more.
    single: int = 0
    linked: set[tuple[int, int, int]] = field(default_factory=set)
    # Each with its size.
    large: list[tuple[int, str]] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    unread: list[OSError] = field(default_factory=list)

    def add(self, path: str, status: os.stat_result) -> None:
        size = status.st_size
        if status.st_nlink == 1:
            self.single += size
        elif (file := (status.st_dev, status.st_ino, size)) in self.linked:
            return
        else:
            self.linked.add(file)
        if size >= LARGE_BYTES:
            self.large.append((size, path))


def total_of(*tallies: Tally) -> int:
    """Hard links count once, also where they are in different tallies."""
    linked = {file for each in tallies for file in each.linked}
    return sum(each.single for each in tallies) + sum(size for _, _, size in linked)


def tally(tops: Iterable[str], leaves_out: Callable[[str], bool] = lambda _: False) -> Tally:
    """Of regular files. No symlink is followed, and what vanishes meanwhile counts for nothing."""
    found, pending = Tally(), list(tops)
    while pending:
        path = pending.pop()
        try:
            status = os.lstat(path)
            if stat.S_ISREG(status.st_mode):
                found.add(path, status)
            elif stat.S_ISDIR(status.st_mode):
                pending += _list(path, found, leaves_out)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            found.unread.append(error)
    return found


def _list(directory: str, found: Tally, leaves_out: Callable[[str], bool]) -> list[str]:
    """Add the directory's own files. Returns its subdirectories."""
    below = []
    with os.scandir(directory) as entries:
        for entry in entries:
            if leaves_out(entry.path):
                found.left_out.append(entry.path)
            elif entry.is_file(follow_symlinks=False):
                # `suppress` would add a tenth to the time for each file.
                try:
                    found.add(entry.path, entry.stat(follow_symlinks=False))
                except FileNotFoundError:
                    continue
            elif entry.is_dir(follow_symlinks=False):
                below.append(entry.path)
    return below
