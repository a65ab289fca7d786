"""The names that ckptd owns, and where they lie.

A run's home holds its `.ckptd/` and `averaged/`. It is the run itself, or else the first of these that can
be made: a sibling, one hidden entry within the run, or a directory apart, in the user's state directory.
"""

import hashlib
import os
import re
import stat
from pathlib import Path

STATE = ".ckptd"
AVERAGED = "averaged"
# It goes before the name of an average that would otherwise begin as one of the trainer's own files does.
AVERAGE_PREFIX = "avg"
LOCAL_CONFIG = "ckptd.toml"
# The files beside the averages that hold the evaluations. Wherever they lie, they are never read as logs.
OWN_TABLE = f"scores{STATE}.csv"
OWN_EVENTS = re.compile(rf"events\.out\.tfevents\.([0-9]+){re.escape(STATE)}")

# Hard links that outlive a trainer's rotation, under the paths that the originals had in the run.
HELD = f"{STATE}/held"
# Copies of a file that the trainer overwrites, as `<file name>/<stem>-<number><suffix>`.
CAPTURED = f"{STATE}/captured"
# Copies of what a user has pinned, each in a directory of its own.
PINNED_COPIES = f"{STATE}/pinned"
# What the command of `ckptd run` has printed: the log before the last rotation, and the current one.
OUTPUT_LOGS = (f"{STATE}/output.log.1", f"{STATE}/output.log")
# The modification time that tells a placeholder from an empty save. It is older than any checkpoint.
PLACEHOLDER_TIME = 1_000_000_000
# No directory: below this name, a path stands for one in the home itself, as an average's in the trash does.
IN_HOME = f"{STATE}/home"


def home_beside(run: Path) -> Path:
    """Scripts sort numbered runs to find the last one, so a new home beside such a run is hidden."""
    plain = run.parent / f"{run.name}{STATE}"
    return run.parent / f".{plain.name}" if run.name[-1:].isdigit() and not os.path.lexists(plain) else plain


def home_within(run: Path) -> Path:
    return run / STATE


def home_apart(run: Path) -> Path:
    """It may be on another file system than the run, so it can hold no trash."""
    top = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    key = hashlib.blake2b(os.fsencode(run), digest_size=8).hexdigest()
    return Path(top, "ckptd", "homes", f"{run.name[:60]}-{key}")


def is_home_name(name: str) -> bool:
    return name.endswith(STATE) and bool(name.removesuffix(STATE).strip("."))


def is_own_log(name: str) -> bool:
    return name == OWN_TABLE or OWN_EVENTS.fullmatch(name) is not None


def is_output_log(path: str) -> bool:
    return path.endswith(OUTPUT_LOGS)


def run_named_by(path: Path) -> Path:
    """The run whose home `path` is. Any other path stands for itself."""
    if not is_home_name(path.name):
        return path
    run = path.with_name(path.name.removesuffix(STATE))
    is_hidden = run.name.startswith(".") and run.name[-1].isdigit() and not os.path.lexists(run)
    return run.with_name(run.name[1:]) if is_hidden else run


def is_state(relative: str) -> bool:
    """Whether a run's relative path is one of ckptd's own, and so counts from the home."""
    return relative.partition("/")[0] == STATE


def locate(run: Path, home: Path, relative: str) -> Path:
    return (home if is_state(relative) else run) / relative.removeprefix(f"{IN_HOME}/")


def locate_text(run: Path, home: Path, relative: str) -> str:
    """The same as `locate` gives, in a tenth of the time."""
    base = str(home if is_state(relative) else run).removesuffix("/")
    return f"{base}/{relative.removeprefix(f'{IN_HOME}/')}"


def may_serve(home: os.stat_result, run: os.stat_result) -> bool:
    """Whether a sibling may be the run's home: only if its owner could write to the run itself.

    In a directory that many may write to, anyone could make a sibling with that name.
    """
    is_shared = run.st_mode & stat.S_IWOTH or (run.st_mode & stat.S_IWGRP and home.st_gid == run.st_gid)
    return stat.S_ISDIR(home.st_mode) and (home.st_uid in (run.st_uid, os.geteuid(), 0) or bool(is_shared))
