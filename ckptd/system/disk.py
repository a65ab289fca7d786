"""Looks at the file system without following a symlink or opening anything but a regular file."""

import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from ckptd.model.errors import DamagedError
from ckptd.model.run import File

T = TypeVar("T")

# What one directory checkpoint may hold.
MAX_TREE_FILES = 100_000
MAX_TREE_DEPTH = 8
# A trainer's own record, such as trainer_state.json.
MAX_RECORD_BYTES = 256 << 20

# Some file systems keep times to two seconds, so a change within this long may leave the time as it was.
CLOCK_TICK_NS = 2_000_000_000

# The errors that mean "absent". Any other means "unknown".
GONE = (FileNotFoundError, NotADirectoryError)


class Listing(Struct):
    """The names in one directory, by kind."""

    files: list[str] = []
    directories: list[str] = []
    links: list[str] = []
    special: list[str] = []


class Tree(Struct):
    """All that is below a directory, relative to the run."""

    files: list[File] = []
    links: list[str] = []
    # Why it cannot be handled as one thing, if so.
    problem: str = ""


def list_directory(path: str | Path) -> Listing:
    listing = Listing()
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.is_file(follow_symlinks=False):
                listing.files.append(entry.name)
            elif entry.is_dir(follow_symlinks=False):
                listing.directories.append(entry.name)
            else:
                (listing.links if entry.is_symlink() else listing.special).append(entry.name)
    return listing


def cached_by_directory(look: Callable[[str], T]) -> Callable[[str], T]:
    """Remembers what `look` says of a directory until an entry comes or goes there.

    A thousand runs may share a parent, and each of them asks about it.
    """
    remembered = lru_cache(maxsize=256)(lambda directory, _version: look(directory))

    def cached(directory: str) -> T:
        status = os.stat(directory)
        if time.time_ns() - status.st_ctime_ns >= CLOCK_TICK_NS:
            return remembered(directory, (status.st_ino, status.st_ctime_ns))
        # A large directory that keeps changing is looked at once a second, and not once for each run in it.
        is_large = status.st_nlink > 200 or status.st_size > 16 << 10
        return (
            remembered(directory, (status.st_ino, "at", int(time.monotonic())))
            if is_large
            else look(directory)
        )

    return cached


def list_below(base: str | Path, relative: str) -> Listing:
    """The listing of a directory that may be absent. One that is reached through a symlink is absent too."""
    try:
        return list_directory(f"{base}/{relative}") if is_real_directory(base, relative) else Listing()
    except GONE:
        return Listing()


def is_real_directory(base: str | Path, relative: str) -> bool:
    path = str(base)
    try:
        for part in filter(None, relative.split("/")):
            path = f"{path}/{part}"
            if not stat.S_ISDIR(os.lstat(path).st_mode):
                return False
    except GONE:
        return False
    return True


def resolve(link: str) -> str:
    try:
        return os.path.realpath(link)
    except (*GONE, RecursionError):
        return link


def stat_file(run: str | Path, path: str) -> File:
    status = os.lstat(f"{run}/{path}")
    if not stat.S_ISREG(status.st_mode):
        raise FileNotFoundError(path)
    return File(path, status.st_size, status.st_mtime_ns, status.st_ino, status.st_nlink, status.st_ctime_ns)


def find_file(run: str | Path, path: str) -> File | None:
    """A regular file below the run, if it is there."""
    try:
        return stat_file(run, path) if is_real_directory(run, path.rpartition("/")[0]) else None
    except GONE:
        return None


def walk(run: str, path: str, top: Listing) -> Tree:
    tree = Tree()
    pending = [(path, top, 0)]
    while pending:
        directory, listing, depth = pending.pop()
        if depth > MAX_TREE_DEPTH or len(tree.files) + len(listing.files) > MAX_TREE_FILES:
            tree.problem = f"it holds over {MAX_TREE_FILES:,} files or {MAX_TREE_DEPTH} levels of directories"
            break
        tree.links += (f"{directory}/{name}" for name in listing.links)
        if odd := listing.links + listing.special:
            tree.problem = f"{directory}/{min(odd)} is a symlink or a special file"
        for name in listing.files:
            with suppress(*GONE):
                tree.files.append(stat_file(run, f"{directory}/{name}"))
        for name in listing.directories:
            pending.append((f"{directory}/{name}", list_below(f"{run}/{directory}", name), depth + 1))
    tree.files.sort(key=lambda file: file.path)
    return tree


def read_record(path: Path, limit: int = MAX_RECORD_BYTES) -> bytes:
    """A whole small file. Raises `DamagedError` for a large one."""
    # Without O_NONBLOCK, opening a FIFO would wait for a writer.
    with open(
        path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)
    ) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_size > limit:
            raise DamagedError(f"{path.name} is no regular file of at most {limit:,} bytes")
        return file.read()


def describe(error: OSError) -> str:
    return error.strerror or str(error)
