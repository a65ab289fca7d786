"""Puts an average in place. The daemon and every command publish through here.

The new average and its manifest first get hidden names beside the old ones. From then on, `recover` can
finish the replacement or take it back, whenever a crash comes.
"""

import random
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ckptd.model.errors import CkptdError
from ckptd.model.run import stamp_of
from ckptd.model.stored import Manifest
from ckptd.store.averages import outputs
from ckptd.store.averages.outputs import Occupant
from ckptd.store.files import records
from ckptd.store.files.directory import Directory, temporary_name
from ckptd.system.files import exchange

_NEXT, _NEXT_MANIFEST, _PREVIOUS = ".ckptd-next", ".ckptd-manifest", ".ckptd-previous"
# An average is dated this long before its oldest input, which leaves room for many later versions.
_BACKDATED_BY = 3600
# rsync compares whole seconds, and some file systems keep only even ones.
_TIME_STEP = 2


def publish(
    staging: Directory,
    place: Directory,
    name: str,
    manifest: Manifest | None,
    may_replace: Callable[[Occupant], bool],
    *,
    older_than: float | None = None,
    closed: int = 0,
) -> Path | None:
    """Move `name` from `staging` to `place`. Returns where its occupant went, if that was set aside.

    `may_replace` may also raise, to refuse. `closed` are permission bits that the manifest must not have.
    """
    if not any(staging.files(name)):
        raise CkptdError(f"the staged average {staging.path / name} has gone")
    _recover(place, name)
    found, aside = outputs.occupant(place, name), None
    replaces = found is Occupant.NOTHING or may_replace(found)
    if manifest:
        if older_than is not None:
            earlier = outputs.manifest_of(place, name)
            manifest = replace(manifest, mtime=_time_before(older_than, earlier.mtime if earlier else 0))
            _set_times(staging, name, manifest.mtime)
        # First, so that a full disk cannot part the average from its manifest.
        closed |= outputs.closed_like(staging, name, place)
        outputs.write_manifest(place, f".{name}{_NEXT_MANIFEST}", manifest, staging.files(name), closed)
    try:
        # In two steps, since a directory that moves on an rclone mount hides its namesake where it arrives.
        staging.move(name, staging, new := f".{name}{_NEXT}", durable=False)
        staging.move(new, place, new, durable=False)
        if not replaces:
            aside = _set_aside(place, name)
        _swap(place, name)
    finally:
        _recover(place, name)
    return aside


def _time_before(oldest_input: float, previous: int) -> int:
    """A time at which no resume takes the average for the newest checkpoint, and which it has not had yet."""
    limit = int(min(oldest_input, time.time())) - _TIME_STEP
    # The random part tells it from an earlier average whose manifest has been deleted.
    start = max(1, limit - _BACKDATED_BY - _TIME_STEP * random.randrange(300))
    return max(start, previous + _TIME_STEP) if previous + _TIME_STEP <= limit else start


def _set_times(directory: Directory, name: str, mtime: int) -> None:
    for path in (*(file.path for file in directory.files(name)), name):
        directory.set_time(path, mtime * 10**9)


def backdate(place: Directory, name: str, older_than: float) -> None:
    """Give an average that is already in place the time that `publish` would have given it."""
    manifest, files = outputs.manifest_of(place, name), list(place.files(name))
    if manifest is None or manifest.mtime or stamp_of(files) != manifest.output:
        return
    manifest = replace(manifest, mtime=_time_before(older_than, 0))
    dated = [replace(file, mtime_ns=manifest.mtime * 10**9) for file in files]
    closed = outputs.closed_like(place, f"{name}.json")
    outputs.write_manifest(place, f".{name}{_NEXT_MANIFEST}", manifest, dated, closed)
    _set_times(place, name, manifest.mtime)
    _recover(place, name)


def _set_aside(place: Directory, name: str) -> Path:
    aside = f"{name}.found-{time.time_ns():x}"
    for ending in ("", ".json"):
        if place.status(name + ending):
            place.move(name + ending, place, aside + ending)
    return place.path / aside


def _swap(place: Directory, name: str) -> None:
    new = f".{name}{_NEXT}"
    statuses = place.status(name), place.status(new)
    # A rename replaces only a file, and only by a file.
    if all(statuses) and any(stat.S_ISDIR(status.st_mode) for status in statuses if status):
        if exchange(place.fd, new, name):
            return
        place.move(name, place, f".{name}{_PREVIOUS}", durable=False)
    place.move(new, place, name)


def _recover(place: Directory, name: str) -> None:
    new, described, previous = (f".{name}{ending}" for ending in (_NEXT, _NEXT_MANIFEST, _PREVIOUS))
    if place.status(previous) and place.status(name) is None:
        place.move(previous, place, name)
    with suppress(CkptdError):
        manifest = records.read(place, described, Manifest)
        if manifest and manifest.output == stamp_of(place.files(name)):
            place.move(described, place, f"{name}.json")
    for leftover in (new, previous, described):
        place.delete(leftover)


def recover(place: Directory) -> None:
    """Finish or take back what a crash interrupted. The caller holds the run's lease."""
    for name in _interrupted(place.names()):
        _recover(place, name)
    place.sweep()


def _interrupted(names: Iterable[str]) -> set[str]:
    endings = (_NEXT, _NEXT_MANIFEST, _PREVIOUS)
    return {name[1:].rpartition(".")[0] for name in names if name.startswith(".") and name.endswith(endings)}


def rename(place: Directory, name: str, to: str) -> None:
    """The average is linked under its new name first, so that a crash leaves it whole under one of them."""
    manifest, staging = outputs.manifest_of(place, name), temporary_name()
    if outputs.occupant(place, name) is Occupant.FROM_WATCH:
        for file in list(place.files(name)):
            place.link(file.path, place, f"{staging}/{to}{file.path.removeprefix(name)}")
        with place.child(staging) as staged:
            publish(
                staged,
                place,
                to,
                manifest,
                lambda _: False,
                closed=outputs.closed_like(place, f"{name}.json"),
            )
        for each in (staging, name, f"{name}.json"):
            place.delete(each)
