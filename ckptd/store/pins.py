"""The names that a user wants kept. Changes are made while `locks.editing` is held."""

import time
from collections.abc import Collection, Mapping

from ckptd.model.errors import CkptdError
from ckptd.model.layout import STATE
from ckptd.model.sighting import Sighting
from ckptd.model.stored import JournalEntry, Pins
from ckptd.store import journal, records
from ckptd.store.directory import Directory, unless_full

PINS = f"{STATE}/pins.json"
_BY_RESTORE = ("restored",)
# Stands in where the restored checkpoint's own sighting is not known. It matches no file.
NO_SIGHTING = Sighting(stamps=(), fingerprint="", identity="", time=0.0)


def read(run: Directory) -> Pins:
    return records.read(run, PINS, Pins) or _from_journal(run)


def _from_journal(run: Directory) -> Pins:
    found, lines = Pins(), journal.read(run)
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


def ensure_stored(run: Directory) -> None:
    """Write the file if it is missing, so that the journal need not be read for it again."""
    if run.status(PINS) is None:
        with unless_full():
            records.write(run, PINS, read(run))


def add(run: Directory, name: str) -> bool:
    """Pin by hand. Returns False if that had been done already."""
    before, now = read(run), time.time()
    pinned = Pins(pins={name: None} | before.pins, pinned_at=before.pinned_at | {name: now})
    records.write(run, PINS, pinned)
    if is_new := name not in before.pins or before.is_restored(name):
        journal.append(run, JournalEntry(time=now, event="pin", name=name))
    return is_new


def add_restored(run: Directory, sightings: Mapping[str, Sighting | None]) -> None:
    before = read(run)
    by_hand = {name: 0.0 for name in sightings if name in before.pins and not before.is_restored(name)}
    known = {name: sighting or before.pins.get(name) or NO_SIGHTING for name, sighting in sightings.items()}
    records.write(run, PINS, Pins(pins=before.pins | known, pinned_at=by_hand | before.pinned_at))
    new = [name for name in sightings if name not in before.pins]
    journal.append(
        run, *(JournalEntry(time=time.time(), event="pin", name=name, reasons=_BY_RESTORE) for name in new)
    )


def drop(run: Directory, names: Collection[str]) -> None:
    before = read(run)
    journal.append(run, *(JournalEntry(time=time.time(), event="unpin", name=name) for name in names))
    left = {name: sighting for name, sighting in before.pins.items() if name not in names}
    pinned_at = {name: when for name, when in before.pinned_at.items() if name in left}
    records.write(run, PINS, Pins(pins=left, pinned_at=pinned_at))
