"""A quick look at an ordinary run: no log is read, no plan is made, and pydantic is not even loaded."""

import os
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ckptd.config.location import default_config_path
from ckptd.config.outline import Outline
from ckptd.discovery import Scanner, find_runs
from ckptd.model.errors import CkptdError
from ckptd.model.layout import LOCAL_CONFIG
from ckptd.model.run import Run
from ckptd.model.stored import Facts
from ckptd.store import pins, state
from ckptd.store.directory import Directory
from ckptd.system.mounts import Mounts


def glance(path: Path) -> tuple[Run, Facts] | None:
    """The run that `one_run` would find, without its scores.

    None if there is a config to validate, a save to wait for or trouble to explain: those are `one_run`'s.
    """
    if os.path.exists(default_config_path()):
        return None
    root, mounts = Path(os.path.realpath(path)), Mounts()
    found = []
    try:
        for each in find_runs(root, lambda below: replace(_recorded(below, root)[0], exclude=())):
            run, facts = _scan(each, root, bool(mounts.remote_type(each)))
            if run.doubt or run.settles_in:
                return None
            if run.checkpoints and each == root:
                return run, facts
            found += [(run, facts)] if run.checkpoints else []
    except (OSError, CkptdError, msgspec.ValidationError):
        return None
    return found[0] if len(found) == 1 else None


def _recorded(path: Path, root: Path) -> tuple[Outline, Path]:
    """What the last daemon went by, and the root from which its globs count."""
    if os.path.lexists(path / LOCAL_CONFIG):
        raise CkptdError(f"{path / LOCAL_CONFIG} needs to be validated")
    with Directory.open(path, root=root) as directory:
        owner = state.read_owner(directory)
    return (msgspec.convert(owner.policy, Outline), owner.root_of(path)) if owner else (Outline(), root)


def _scan(path: Path, root: Path, remote: bool) -> tuple[Run, Facts]:
    outline, watched = _recorded(path, root)
    with Directory.open(path, root=root) as directory:
        facts = state.read_facts(directory) or Facts()
        restored = {name: sighting for name, sighting in pins.read(directory).items() if sighting}
        copied = facts.inode not in (0, state.inode(directory))
        scanner = Scanner(path, watched, state.read_cache(directory))
    return scanner.scan(outline, restored | facts.sightings, copied=copied, remote=remote), facts
