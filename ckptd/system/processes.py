"""What this host can tell of other processes: whether one has ended, and which files they have open."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path


@cache
def _namespace() -> str:
    """Tells this host's process numbers, since its last start, from those of any other host or container."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}-{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return os.urandom(16).hex()


def process_id() -> str:
    """A name for this process that means the same on every host."""
    return f"{_namespace()}-{os.getpid()}"


def has_ended(process: str) -> bool:
    """False for a `process_id` of another host, which cannot be asked."""
    import psutil

    namespace, _, number = process.rpartition("-")
    return namespace == _namespace() and number.isdecimal() and not psutil.pid_exists(int(number[:9]))


def open_paths() -> set[str]:
    """The files that other processes have open, as far as this user may see.

    Only links are read. psutil would also ask each file's mount, and one of those may hang.
    """
    paths = set()
    for number in set(filter(str.isdecimal, os.listdir("/proc"))) - {str(os.getpid())}:
        with suppress(OSError):
            for fd in os.listdir(f"/proc/{number}/fd"):
                with suppress(FileNotFoundError):
                    paths.add(os.readlink(f"/proc/{number}/fd/{fd}"))
    return paths
