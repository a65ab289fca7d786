"""Chooses the files beside a run's checkpoints that resuming needs: logs, pointers and configs."""

import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace
from pathspec import GitIgnoreSpec

from ckptd import formats
from ckptd.config.policy import Policy
from ckptd.discovery.layout import Exclusions
from ckptd.discovery.names import without_numbers
from ckptd.model.copies import Copy
from ckptd.model.errors import CkptdError, explained
from ckptd.model.jobs import SmallFiles
from ckptd.model.layout import STATE, is_state
from ckptd.model.run import digest
from ckptd.model.text import size_text
from ckptd.model.vocabulary import COUNTED, is_alias, is_leftover, may_hold_tensors, words_of
from ckptd.remote.manifest import Pointer
from ckptd.remote.sources import Source, source_of
from ckptd.store.files.run_directory import RunDirectory
from ckptd.system.secrets import HYDRA, TOKENIZER, why_private

MAX_FILE_BYTES, MAX_LOG_BYTES, MAX_FILES = 16 << 20, 64 << 20, 200
_SETTINGS = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".hocon", ".pbtxt", ".jinja")
_TOKENIZER_OR_ARGUMENTS = re.compile(
    rf"(?i)(?:.*[-_.])?(?:{TOKENIZER}|args|opts?|hparams|config)"
    r"(?:[-_.].*)?\.(?:txt|model|codes|vocab|bin)|.*\.(?:spm|tiktoken)"
)


class Choice(NamedTuple):
    paths: list[str]
    # By path: why a file that would have gone stays where it is.
    left_out: dict[str, str]


def _candidates(run: RunDirectory, wanted: SmallFiles) -> Iterator[tuple[str, bool]]:
    """Each with whether it is a loose file. Those that discovery has met come first, in case of many."""
    yield from ((path, True) for path in (*wanted.pointers, *wanted.logs) if not path.startswith("../"))
    saves = [name for name in wanted.saves.values() if not is_state(name)]
    for directory in sorted({"", HYDRA, *(name.rpartition("/")[0] for name in saves)}):
        with suppress(CkptdError, PermissionError):
            for name in sorted(run.names(directory), key=len):
                path = f"{directory}/{name}" if directory else name
                if is_leftover(name):
                    continue
                if _is_settings(name):
                    yield path, True
                elif (run.path / path).is_symlink() or _is_unnumbered_weights(run.path / path):
                    yield path, False
    if wanted.include:
        spec = GitIgnoreSpec.from_lines(wanted.include)
        for top in (name for name in run.names() if name != STATE and name not in wanted.saves):
            yield from ((file.path, True) for file in run.files(top) if spec.match_file(file.path))


def _is_unnumbered_weights(path: Path) -> bool:
    """Such as `best.pt`. A numbered file may be a save that has come since the scan."""
    with suppress(OSError, CkptdError):
        if (
            without_numbers(path.name) == path.name
            and path.is_file()
            and path.stat().st_size <= MAX_FILE_BYTES
        ):
            return may_hold_tensors(path.name) and bool(
                (found := formats.inspect(path)) and found.has_tensors
            )
    return False


def _why_not(run: RunDirectory, path: str, is_loose: bool, wanted: SmallFiles) -> str | None:
    """None if it goes. Empty if it is no file of the run's."""
    try:
        status = run.status(path)
        if status is None or not stat.S_ISREG(status.st_mode):
            return None if status and stat.S_ISLNK(status.st_mode) else ""
        if status.st_size > (limit := MAX_LOG_BYTES if path in wanted.logs else MAX_FILE_BYTES):
            return f"it is larger than {size_text(limit)}"
        os.close(run.open_file(path))
        if not is_loose or path in wanted.include:
            return None
        reasons = (why_private(run.path / each, is_log=path in wanted.logs) for each in _from_top(path))
        return next(filter(None, reasons), None) or _why_no_pointer(run, path, wanted)
    except (CkptdError, OSError) as error:
        return explained(error)


def _why_no_pointer(run: RunDirectory, path: str, wanted: SmallFiles) -> str | None:
    """Notes and scripts name checkpoints too. A pointer is named as one, or holds little but the name."""
    name = Path(path).name
    if path not in wanted.pointers or path in wanted.logs or _is_settings(name):
        return None
    is_pointer = is_alias(name) or not COUNTED.isdisjoint(words_of(name))
    is_pointer = is_pointer or len((run.read(path, MAX_FILE_BYTES) or b"").split()) <= 2
    is_included = GitIgnoreSpec.from_lines(wanted.include).match_file(path)
    return None if is_pointer or is_included else "it holds more than the name of a checkpoint"


def _is_settings(name: str) -> bool:
    return name.endswith(_SETTINGS) or _TOKENIZER_OR_ARGUMENTS.fullmatch(name) is not None


def _from_top(path: str) -> list[Path]:
    return [*reversed(Path(path).parents[:-1]), Path(path)]


def choose(run: RunDirectory, root: Path, wanted: SmallFiles) -> Choice:
    excludes = Exclusions(root, run.path, Policy.model_construct(exclude=wanted.exclude)).excludes
    found = Choice([], {})
    for path, is_loose in dict(_candidates(run, wanted)).items():
        if excludes(path) or any(str(each) in wanted.saves for each in _from_top(path)):
            continue
        is_full = len(found.paths) == MAX_FILES
        why = f"there are over {MAX_FILES} small files" if is_full else _why_not(run, path, is_loose, wanted)
        if why is None:
            found.paths.append(path)
        elif why:
            found.left_out[path] = why
    return found


def small_files(run: RunDirectory, root: Path, wanted: SmallFiles) -> Source:
    paths = choose(run, root, wanted).paths
    source = source_of(Copy(kind="files", name="small files", time=time.time()), run, paths, run.locate)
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
