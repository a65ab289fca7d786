"""Chooses the files beside a run's checkpoints that resuming needs: logs, pointers and configs."""

import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ckptd.config.policy import Policy
from ckptd.discovery.layout import Exclusions
from ckptd.discovery.names import without_numbers
from ckptd.discovery.words import TENSOR_SUFFIXES, is_leftover, is_output, words_of
from ckptd.model.copies import Copy
from ckptd.model.errors import CkptdError
from ckptd.model.jobs import SmallFiles
from ckptd.model.layout import is_state
from ckptd.model.run import digest
from ckptd.remote.manifest import Pointer
from ckptd.remote.sources import Source, source_of
from ckptd.store.run_directory import RunDirectory

MAX_FILE_BYTES, MAX_LOG_BYTES, MAX_FILES = 16 << 20, 64 << 20, 200
_TEXT_LOGS = (".log", ".out", ".err", ".csv", ".tsv", ".jsonl")
# Hydra keeps a run's config here.
_CONFIG_DIRECTORIES = (".hydra",)


def _candidates(run: RunDirectory, wanted: SmallFiles) -> Iterator[str]:
    """Those that discovery has met come first, in case there are too many."""
    yield from (path for path in (*wanted.pointers, *wanted.logs) if not path.startswith("../"))
    saves = [name for name in wanted.saves.values() if not is_state(name)]
    forms = set(map(without_numbers, wanted.saves))
    for directory in sorted({"", *_CONFIG_DIRECTORIES, *(name.rpartition("/")[0] for name in saves)}):
        with suppress(CkptdError, PermissionError):
            for name in sorted(run.names(directory), key=len):
                path = f"{directory}/{name}" if directory else name
                status = run.status(path)
                # A save that has come since the scan is no small file, however small it is.
                is_save = without_numbers(path) in forms or (
                    name.endswith(TENSOR_SUFFIXES) and without_numbers(name) != name
                )
                is_media = is_output(name) and not (name.endswith(_TEXT_LOGS) or "tfevents" in name)
                is_link = status is not None and stat.S_ISLNK(status.st_mode)
                if not is_leftover(name) and (is_link or not (is_save or is_media)):
                    yield path


def _is_small(run: RunDirectory, path: str, wanted: SmallFiles) -> bool:
    if any(str(each) in wanted.saves for each in (Path(path), *Path(path).parents)):
        return False
    with suppress(CkptdError, PermissionError, FileNotFoundError):
        if (status := run.status(path)) and stat.S_ISREG(status.st_mode):
            with open(run.open_file(path), "rb"):
                return status.st_size <= (MAX_LOG_BYTES if path in wanted.logs else MAX_FILE_BYTES)
        return status is not None and stat.S_ISLNK(status.st_mode)
    return False


def small_files(run: RunDirectory, root: Path, wanted: SmallFiles) -> Source:
    excludes = Exclusions(root, run.path, Policy.model_construct(exclude=wanted.exclude)).excludes
    paths: dict[str, None] = {}
    for path in _candidates(run, wanted):
        if len(paths) < MAX_FILES and not excludes(path) and _is_small(run, path, wanted):
            paths[path] = None
    source = source_of(Copy(kind="files", name="small files", time=time.time()), run, list(paths), run.locate)
    manifest, named = source.manifest, dict(wanted.pointers)
    for link, target in manifest.links.items():
        inside = Path(run.path, link).parent.joinpath(target).resolve()
        above = (
            str(each.relative_to(run.path))
            for each in (inside, *inside.parents)
            if each.is_relative_to(run.path)
        )
        named[link] = tuple(wanted.saves[each] for each in above if each in wanted.saves)[:1]
    links = {link: target for link, target in manifest.links.items() if named[link]}
    members = (*(file.path for file in manifest.files), *links)
    pointers = {path: _pointer(path, named[path], wanted) for path in members if path in named}
    contents = digest(*((file.path, file.size, file.mtime_ns) for file in manifest.files), links, pointers)
    copy = replace(manifest.copy, contents=contents)
    return source.with_fields(copy=copy, members=members, links=links, pointers=pointers)


def _pointer(path: str, targets: tuple[str, ...], wanted: SmallFiles) -> Pointer:
    newest = [name for name in targets if name in wanted.newest]
    if not newest or "best" in words_of(path.rpartition("/")[2]):
        return Pointer(targets)
    return Pointer((newest[0], *(name for name in targets if name != newest[0])), *wanted.newest[newest[0]])
