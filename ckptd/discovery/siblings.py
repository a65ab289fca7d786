"""Finds weights and training state that a trainer saves side by side, as `models/` and `training_states/`.

A removal stays inside its run, so the parent of the two directories is the run.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path

from ckptd.model.layout import LOCAL_CONFIG, STATE, home_beside
from ckptd.model.vocabulary import holds_checkpoints, is_leftover, may_hold_tensors
from ckptd.system.disk import cached_by_directory, list_below, list_directory

_HOLDS_STATE = re.compile(
    r"(?:(?:train(?:ing|er)?|resume|opt(?:im(?:izer)?)?)[-_]?)?states?|optim(?:izer)?s?", re.IGNORECASE
)


def holds_state(name: str) -> bool:
    return _HOLDS_STATE.fullmatch(name) is not None


@cached_by_directory
def _named_so(directory: str) -> list[str]:
    names = list_directory(directory).directories
    return sorted(name for name in names if holds_checkpoints(name) or holds_state(name))


def paired_directories(parent: Path, enters: Callable[[str], bool] = bool) -> list[str]:
    """The one directory of weights in `parent` and then those of training state, or nothing."""
    try:
        names = list(filter(enters, _named_so(str(parent))))
        weights = [name for name in names if holds_checkpoints(name)]
        states = [name for name in names if holds_state(name) and _may_hold_saves(parent, name)]
    except OSError:
        return []
    paired = weights + states if len(weights) == 1 and states else []
    return [] if any(_is_a_run_already(parent / name) for name in paired) else paired


def _may_hold_saves(parent: Path, name: str) -> bool:
    """False for a package of source code. A trainer may make the directory long before its first save."""
    listing = list_below(parent, name)
    files = [each for each in listing.files if not is_leftover(each)]
    is_empty = not (files or listing.directories)
    return is_empty or any(may_hold_tensors(each) and re.search(r"[0-9]", each) for each in files)


def _is_a_run_already(directory: Path) -> bool:
    """Its pins, its trash and its config must go on counting."""
    own = (directory / STATE, directory / LOCAL_CONFIG, home_beside(directory) / STATE)
    return any(map(os.path.lexists, own))
