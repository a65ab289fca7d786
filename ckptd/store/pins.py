"""The names that a user wants kept. Changes are made while `locks.editing` is held."""

import os
import time
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from ckptd.model.errors import CkptdError
from ckptd.model.layout import STATE
from ckptd.model.sighting import Sighting
from ckptd.model.stored import JournalEntry, Pins
from ckptd.store import journal
from ckptd.store.files import records
from ckptd.store.files.directory import Directory, unless_full
from ckptd.store.files.run_directory import RunDirectory

PINS = f"{STATE}/pins.json"
# An extended attribute of the run's directory: the pins, compressed. It goes wherever the run is moved.
_MARK = "user.ckptd.pins"
_BY_RESTORE = ("restored",)
# Stands in where the restored checkpoint's own sighting is not known. It matches no file.
NO_SIGHTING = Sighting(stamps=(), fingerprint="", identity="", time=0.0)


def read(run: Directory) -> Pins:
    return records.read(run, PINS, Pins) or _from_journal(run)


def _from_journal(run: Directory) -> Pins:
    found, lines = _from_mark(run), journal.read(run)
    if lines.is_newer or any(b'pin"' in line for line in lines.damaged):
        raise CkptdError(
            f"{PINS} is missing, and {journal.JOURNAL} has lines about pins that cannot be read: "
            "repair those lines or delete them, and pin again what must stay"
        )
    for line in lines.entries:
        if line.event == "pin":
            found.pins[line.name] = NO_SIGHTING if line.reasons == _BY_RESTORE else None
        elif line.event == "unpin":
            found.pins.pop(line.name, None)
    return found


def _from_mark(run: Directory) -> Pins:
    try:
        data = zlib.decompressobj().decompress(os.getxattr(run.fd, _MARK), records.MAX_RECORD_BYTES >> 8)
    except (OSError, zlib.error):
        return Pins()
    return records.decode(data, Pins, f"the attribute {_MARK} of {run.path}")


def is_marked(run: Path) -> bool:
    """Whether a directory carries pins, as a run does that was moved away from its home."""
    with suppress(OSError), Directory.open(run) as directory:
        return bool(_from_mark(directory).pins)
    return False


def mark_run(run: Directory, pinned: Pins) -> bool:
    """Let a run whose home is not in it carry its pins. False if its file system has no place for them."""
    if not isinstance(run, RunDirectory) or run.is_gone or run.home_path.is_relative_to(run.path):
        return True
    names = {name: NO_SIGHTING if pinned.is_restored(name) else None for name in pinned.pins}
    try:
        if (marked := Pins(pins=names)) != _from_mark(run):
            os.setxattr(run.fd, _MARK, zlib.compress(records.encode(marked)))
    except OSError:
        return False
    return True


def _write(run: Directory, pinned: Pins) -> None:
    records.write(run, PINS, pinned)
    mark_run(run, pinned)


def ensure_stored(run: Directory) -> None:
    """Write the file if it is missing, so that the journal need not be read for it again."""
    if run.status(PINS) is None:
        with unless_full():
            records.write(run, PINS, read(run))


def add(run: Directory, name: str) -> bool:
    """Pin by hand. Returns False if that had been done already."""
    before, now = read(run), time.time()
    pinned = Pins(pins={name: None} | before.pins, pinned_at=before.pinned_at | {name: now})
    _write(run, pinned)
    if is_new := name not in before.pins or before.is_restored(name):
        journal.append(run, JournalEntry(time=now, event="pin", name=name))
    return is_new


def add_restored(run: Directory, sightings: Mapping[str, Sighting | None]) -> None:
    before = read(run)
    by_hand = {name: 0.0 for name in sightings if name in before.pins and not before.is_restored(name)}
    known = {name: sighting or before.pins.get(name) or NO_SIGHTING for name, sighting in sightings.items()}
    _write(run, Pins(pins=before.pins | known, pinned_at=by_hand | before.pinned_at))
    new = [name for name in sightings if name not in before.pins]
    journal.append(
        run, *(JournalEntry(time=time.time(), event="pin", name=name, reasons=_BY_RESTORE) for name in new)
    )


def drop(run: Directory, names: Collection[str]) -> None:
    before = read(run)
    journal.append(run, *(JournalEntry(time=time.time(), event="unpin", name=name) for name in names))
    left = {name: sighting for name, sighting in before.pins.items() if name not in names}
    pinned_at = {name: when for name, when in before.pinned_at.items() if name in left}
    _write(run, Pins(pins=left, pinned_at=pinned_at))
