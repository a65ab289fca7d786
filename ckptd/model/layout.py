"""The names that ckptd owns, and where they lie.

A run's home holds its `.ckptd/` and `averaged/`. It is the run itself, or the sibling `<name>.ckptd/`.
"""

import os
import re
import stat
from pathlib import Path

STATE = ".ckptd"
AVERAGED = "averaged"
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
# No directory: below this name, a path stands for one in the home itself, as an average's in the trash does.
IN_HOME = f"{STATE}/home"


def home_beside(run: Path) -> Path:
    return run.parent / f"{run.name}{STATE}"


def is_home_name(name: str) -> bool:
    return name.endswith(STATE) and bool(name.removesuffix(STATE).strip("."))


def is_own_log(name: str) -> bool:
    return name == OWN_TABLE or OWN_EVENTS.fullmatch(name) is not None


def run_named_by(path: Path) -> Path:
    """The run whose home `path` is. Any other path stands for itself."""
    return path.with_name(path.name.removesuffix(STATE)) if is_home_name(path.name) else path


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
