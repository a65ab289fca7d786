"""Brings what the first release stored into today's layout. Each step can be done again after a crash.

That release kept everything inside the run, and wrote no `home.json`. The record is written last.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from ckptd.model.errors import NO_ROOM, CkptdError, explained
from ckptd.model.layout import AVERAGED, STATE, home_beside
from ckptd.model.run import stamp_of
from ckptd.store import homes
from ckptd.store.averages import outputs, publishing
from ckptd.store.files import locks
from ckptd.store.files.directory import Directory
from ckptd.store.files.run_directory import RunDirectory


def is_due(run: RunDirectory) -> bool:
    return not run.is_gone and run.status(homes.RECORD) is None


def upgrade(run: RunDirectory, output_dirs: Collection[Path], *, beside: bool, oldest: float | None) -> str:
    """The caller holds the lease, and finds the home again afterwards. Returns why it could not move, if so.

    `output_dirs` are absolute, or relative to the home. `oldest` is the time of the oldest checkpoint.
    """
    with locks.editing(run):
        # The successor's record only saved a sync.
        run.delete(f"{STATE}/successor.json")
        problem, home = "", run.home_path
        if home == run.path:
            _modernise_averages(run, output_dirs, oldest)
            problem = _move_state(run) if beside else ""
            home = home_beside(run.path) if beside and not problem else home
        with RunDirectory(run.path, home) as moved:
            for directory in output_dirs if home != run.path else ():
                if not directory.is_absolute():
                    _move_averages(moved, str(directory), everything=directory == Path(AVERAGED))
            homes.record(moved)
    return problem


def _modernise_averages(run: RunDirectory, output_dirs: Collection[Path], oldest: float | None) -> None:
    _replace_symlinks(run.home())
    for directory in output_dirs:
        with suppress(FileNotFoundError, CkptdError), run.output_directory(run.path / directory) as place:
            if directory.is_absolute():
                _replace_symlinks(place)
        for each in (directory, directory / outputs.PINNED) if oldest is not None else ():
            with suppress(FileNotFoundError, CkptdError), run.output_directory(run.path / each) as place:
                publishing.recover(place)
                for name in (name.removesuffix(".json") for name in place.names() if name.endswith(".json")):
                    manifest = outputs.manifest_of(place, name)
                    # Only a file matches a pattern such as *.pt, and only it is dated in one step.
                    if manifest and manifest.settings and [file.path for file in place.files(name)] == [name]:
                        publishing.backdate(place, name, oldest or 0)


def _replace_symlinks(base: Directory) -> None:
    """Put each average that is a directory where the symlink to it was."""
    for quoted in base.names(outputs.GENERATIONS):
        relative, generations = unquote(quoted, errors="surrogateescape"), f"{outputs.GENERATIONS}/{quoted}"
        with suppress(FileNotFoundError, CkptdError), base.parent_of(relative) as (place, name):
            linked, manifest = outputs.generation_of(place, name), outputs.manifest_of(place, name)
            for each in reversed(base.names(generations)):
                path = f"{generations}/{each}"
                # After a crash the link may be gone already, and then the manifest tells which one it was.
                is_described = manifest and manifest.output == stamp_of(base.files(path))
                if (linked and linked.name == each) or (place.status(name) is None and is_described):
                    place.delete(name)
                    base.move(path, place, name)
                    break
    base.delete(outputs.GENERATIONS)


def _move_state(run: RunDirectory) -> str:
    if problem := homes.why_no_sibling(run.path):
        return problem
    try:
        with RunDirectory(run.path, home_beside(run.path)) as beside:
            homes.hide_from_git(beside)
            run.home().move(STATE, beside.home(), STATE)
    except OSError as error:
        # A full disk is no reason to stay for good.
        if error.errno in NO_ROOM:
            raise
        return explained(error)
    return ""


def _move_averages(run: RunDirectory, directory: str, *, everything: bool) -> None:
    """A directory with another name than `averaged` may be one that the user's own files share."""
    home = run.home()
    with suppress(FileNotFoundError, CkptdError), run.child(directory) as place:
        for name in place.names():
            output = name.removesuffix(".json")
            is_own = name == outputs.PINNED or (name != output and outputs.manifest_of(place, output))
            # The manifest goes last, since it is what shows the average to be ckptd's.
            for each in dict.fromkeys((output, name)) if everything or is_own else ():
                if place.status(each) and home.status(f"{directory}/{each}") is None:
                    place.move(each, home, f"{directory}/{each}")
        for empty in (directory, *map(str, Path(directory).parents[:-1])):
            with suppress(OSError), run.parent_of(empty) as (parent, name):
                os.rmdir(name, dir_fd=parent.fd)
