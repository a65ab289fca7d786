"""Published averages: reading their manifests, telling whose a file is, and saving a copy."""

import math
import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from msgspec.structs import replace

from ckptd.model.context import Output
from ckptd.model.errors import CkptdError
from ckptd.model.layout import STATE
from ckptd.model.run import File, stamp_of
from ckptd.model.stored import Manifest
from ckptd.store.files import access, records
from ckptd.store.files.directory import Directory, temporary_name
from ckptd.store.files.run_directory import RunDirectory
from ckptd.system.acl import named_by_default, readers_of

PINNED = "pinned"
_PINNED_NAME = re.compile(r"\.step\d+\.[0-9a-f]{6}")
# The first release kept an average that is a directory here, and published a symlink to it.
GENERATIONS = f"{STATE}/generations"


class Occupant(Enum):
    """What has an output's name, or its manifest's."""

    NOTHING = auto()
    # An average as `ckptd watch` or `ckptd average` left it.
    FROM_WATCH = auto()
    FROM_COMMAND = auto()
    PINNED = auto()
    # An average that something has changed since.
    CHANGED = auto()
    FOREIGN = auto()


def manifest_of(place: Directory, name: str) -> Manifest | None:
    """None also where the file is not ckptd's."""
    with suppress(CkptdError):
        return records.read(place, f"{name}.json", Manifest)
    return None


def occupant(place: Directory, name: str) -> Occupant:
    manifest = manifest_of(place, name)
    if manifest is None:
        return Occupant.FOREIGN if place.status(name) or place.status(f"{name}.json") else Occupant.NOTHING
    if place.status(name) is None:
        return Occupant.NOTHING
    if place.path.name == PINNED and _PINNED_NAME.search(name):
        return Occupant.PINNED
    if stamp_of(place.files(name)) != manifest.output:
        return Occupant.CHANGED
    return Occupant.FROM_WATCH if manifest.settings else Occupant.FROM_COMMAND


def generation_of(place: Directory, name: str) -> Path | None:
    """Where the average is, if the name is one of the first release's symlinks."""
    status = place.status(name)
    if status is None or not stat.S_ISLNK(status.st_mode):
        return None
    target = Path(os.path.normpath(place.path / os.readlink(name, dir_fd=place.fd)))
    return target if target.parent.parent.match(GENERATIONS) else None


def read(run: RunDirectory, directories: Iterable[Path], *, with_files: bool = False) -> dict[Path, Output]:
    outputs: dict[Path, Output] = {}
    for directory in directories:
        # A symlink in its place holds no averages. Publishing says why it cannot be used.
        with suppress(FileNotFoundError, CkptdError), run.output_directory(directory) as place:
            for name in (each.removesuffix(".json") for each in place.names() if each.endswith(".json")):
                if (manifest := manifest_of(place, name)) and (files := _files(place, name)):
                    size = sum(file.size for file in files)
                    located = (replace(file, path=str(directory / file.path)) for file in files)
                    outputs[directory / name] = Output(
                        manifest,
                        stamp_of(files) == manifest.output,
                        size,
                        tuple(located) if with_files else (),
                    )
    return outputs


def _files(place: Directory, name: str) -> list[File]:
    if generation := generation_of(place, name):
        with suppress(FileNotFoundError), Directory.open(generation.parent) as generations:
            return list(generations.files(generation.name))
    return list(place.files(name))


def write_manifest(
    place: Directory, file: str, manifest: Manifest, files: Iterable[File], closed: int
) -> None:
    """It describes `files`. `closed` are the permission bits that it must not have."""

    def finite(scores: dict[str, float]) -> dict[str, float]:
        # Users' scripts read this file, and strict JSON has no NaN.
        return {name: value for name, value in scores.items() if math.isfinite(value)}

    scores, metrics = tuple(map(finite, manifest.scores)), finite(manifest.metrics)
    manifest = replace(manifest, output=stamp_of(files), scores=scores, metrics=metrics)
    narrowed = Directory(place.fd, place.path, place)
    narrowed.mode &= ~closed
    narrowed.write(file, records.encode(manifest, indent=1))


def closed_like(place: Directory, name: str, into: Directory | None = None) -> int:
    """The permission bits to withhold from a file, made in `into`, that is no more readable than this one."""
    if place.status(name) is None:
        return 0
    with place.parent_of(name) as (parent, last):
        readers = readers_of(f"/proc/self/fd/{parent.fd}/{last}")
    named = named_by_default((into or place).fd)
    return access.closed_bits([readers], place.owner.st_gid, named) | 0o077 & ~readers.mode


def save_copy(place: Directory, name: str, *, link: bool = False) -> Path:
    """Copy an average to `pinned/` beside it, under a name that no later average replaces."""
    manifest, files = manifest_of(place, name), list(place.files(name))
    if manifest is None or stamp_of(files) != manifest.output:
        raise CkptdError(
            f"{place.path / name} is not the average that its manifest describes: try again shortly"
        )
    suffix = Path(name).suffix if files[0].path == name else ""
    step = max((step for step in manifest.steps if step is not None), default=0)
    copy = f"{PINNED}/{name.removesuffix(suffix)}.step{step}.{manifest.output[:6]}{suffix}"
    if place.status(copy) is None:
        partial = f"{PINNED}/{temporary_name()}"
        try:
            for file in files:
                (place.link if link else place.copy)(file.path, place, partial + file.path.removeprefix(name))
            if not all(map(place.has, files)):
                raise CkptdError(f"{place.path / name} was replaced while it was copied: try again")
            sources = access.guards((place.path / file.path for file in files), place.path)
            access.finalise(place.path / partial, sources, place.owner.st_gid)
            place.move(partial, place, copy)
        finally:
            place.delete(partial)
    write_manifest(place, f"{copy}.json", manifest, place.files(copy), closed_like(place, f"{name}.json"))
    return place.path / copy
