"""Published averages: reading their manifests, replacing them in one step, and saving a copy."""

import math
import os
import shutil
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from msgspec.structs import replace

from ckptd.model.context import Output
from ckptd.model.errors import CkptdError
from ckptd.model.layout import STATE
from ckptd.model.run import File, stamp_of
from ckptd.model.stored import Manifest
from ckptd.store import records
from ckptd.store.directory import TEMPORARY, Directory
from ckptd.store.staging import STAGED_OUTPUT, shelf_of

GENERATIONS = f"{STATE}/generations"
PINNED = "pinned"
# A reader that has resolved the link gets this long to finish, unless more than two newer ones appear.
GENERATION_GRACE = 300.0
_OLD_GENERATIONS = 2


def _generations_of(relative: str) -> str:
    return f"{GENERATIONS}/{quote(os.fsencode(relative), safe='')}"


def _content(shelf: Directory, relative: str) -> str:
    """Where an output's bytes are. The only link that is followed is one to a generation of its own."""
    target = os.path.normpath(os.path.join(os.path.dirname(relative), shelf.link_target(relative) or ""))
    return target if os.path.dirname(target) == _generations_of(relative) else relative


def _files(shelf: Directory, relative: str) -> list[File]:
    return list(shelf.files(_content(shelf, relative)))


def read(run: Directory, directories: Iterable[Path]) -> dict[Path, Output]:
    outputs: dict[Path, Output] = {}
    for directory in directories:
        # A symlink in its place holds no averages. Publishing says why it cannot be used.
        with suppress(FileNotFoundError, CkptdError):
            if directory.is_relative_to(run.path):
                outputs |= _read(run, "".join(f"{name}/" for name in directory.relative_to(run.path).parts))
            else:
                with Directory.open(directory) as shelf:
                    outputs |= _read(shelf, "")
    return outputs


def _read(shelf: Directory, prefix: str) -> dict[Path, Output]:
    outputs = {}
    for name in shelf.names(prefix.rstrip("/")):
        if not name.endswith(".json"):
            continue
        relative = prefix + name.removesuffix(".json")
        with suppress(CkptdError):
            files = _files(shelf, relative)
            if files and (manifest := records.read(shelf, prefix + name, Manifest)):
                size = sum(file.size for file in files)
                outputs[shelf.path / relative] = Output(manifest, stamp_of(files) == manifest.output, size)
    return outputs


def write_manifest(shelf: Directory, relative: str, manifest: Manifest, files: Iterable[File]) -> None:
    def finite(scores: dict[str, float]) -> dict[str, float]:
        # Users' scripts read this file, and strict JSON has no NaN.
        return {name: value for name, value in scores.items() if math.isfinite(value)}

    scores, metrics = tuple(map(finite, manifest.scores)), finite(manifest.metrics)
    manifest = replace(manifest, output=stamp_of(files), scores=scores, metrics=metrics)
    shelf.write(f"{relative}.json", records.encode(manifest, indent=1))


def publish(run: Directory, staging: str, output: Path, manifest: Manifest) -> None:
    """Put the staged average in place, and then its manifest."""
    shelf, relative = shelf_of(run, output)
    with shelf:
        staged = f"{staging}/{STAGED_OUTPUT}/{output.name}"
        files = list(shelf.files(staged))
        if not files:
            raise CkptdError(f"the staged average {shelf.path / staged} has gone")
        # Staged first, so that a full disk cannot part the average from its manifest.
        write_manifest(shelf, staged, manifest, files)
        existing = shelf.status(relative)
        if existing and (stat.S_ISDIR(existing.st_mode) or shelf.status(f"{relative}.json") is None):
            # ckptd cannot tell that it wrote this, so it is not ckptd's to replace.
            if stat.S_ISLNK(existing.st_mode):
                shelf.delete(relative)
            else:
                shelf.move(relative, shelf, f"{relative}.found-{time.time_ns():x}")
        if [file.path for file in files] != [staged]:
            generation = f"{_generations_of(relative)}/{time.time_ns():020d}"
            shelf.move(staged, shelf, generation)
            with shelf.child(os.path.dirname(staged)) as directory:
                target = os.path.relpath(generation, os.path.dirname(relative) or ".")
                os.symlink(target, output.name, dir_fd=directory.fd)
        shelf.move(staged, shelf, relative)
        shelf.move(f"{staged}.json", shelf, f"{relative}.json")
        sweep_generations(shelf)


def sweep_generations(shelf: Directory) -> bool:
    """Delete generations that readers have had time to leave. Returns whether any old one is left."""
    lingering = False
    for quoted in shelf.names(GENERATIONS):
        relative = unquote(quoted, errors="surrogateescape")
        with suppress(CkptdError):
            current = _content(shelf, relative)
            names = [name for name in shelf.names(f"{GENERATIONS}/{quoted}") if name.isdecimal()]
            paths = [f"{GENERATIONS}/{quoted}/{name}" for name in names]
            position = paths.index(current) if current in paths else -1
            for index, path in enumerate(paths):
                recent = 0 < position - index <= _OLD_GENERATIONS
                if recent and time.time() - int(names[index + 1]) / 1e9 < GENERATION_GRACE:
                    lingering = True
                elif index != position:
                    shelf.delete(path)
    return lingering


def save_copy(run: Directory, output: Path, *, link: bool = False) -> Path:
    """Copy an average to `pinned/` beside it, under a name that no later average replaces."""
    shelf, relative = shelf_of(run, output)
    with shelf:
        manifest = records.read(shelf, f"{relative}.json", Manifest)
        content = _content(shelf, relative)
        files = list(shelf.files(content))
        if manifest is None or stamp_of(files) != manifest.output:
            raise CkptdError(f"{output} is not the average that its manifest describes: try again shortly")
        suffix = output.suffix if content == relative else ""
        steps = [step for step in manifest.steps if step is not None]
        name = f"{output.name.removesuffix(suffix)}.step{max(steps, default=0)}.{manifest.output[:6]}{suffix}"
        copy = os.path.join(os.path.dirname(relative), PINNED, name)
        if shelf.status(copy) is None:
            partial = os.path.join(os.path.dirname(copy), f".{os.urandom(6).hex()}{TEMPORARY}")
            try:
                for file in files:
                    target = partial + file.path.removeprefix(content)
                    if link:
                        shelf.link(file.path, shelf, target)
                    else:
                        _copy(shelf, file.path, target)
                if not all(map(shelf.has, files)):
                    raise CkptdError(f"{output} was replaced while it was copied: try again")
                shelf.move(partial, shelf, copy)
            finally:
                shelf.delete(partial)
        write_manifest(shelf, copy, manifest, shelf.files(copy))
        return shelf.path / copy


def _copy(shelf: Directory, source: str, target: str) -> None:
    with (
        shelf.parent_of(target, create=True),
        open(shelf.open_file(source), "rb") as reader,
        open(shelf.open_file(target, os.O_WRONLY | os.O_CREAT), "wb") as writer,
    ):
        os.fchmod(writer.fileno(), stat.S_IMODE(os.fstat(reader.fileno()).st_mode))
        shutil.copyfileobj(reader, writer)
        writer.flush()
        os.fsync(writer.fileno())
