"""Checkpoints that a user wants kept. Changes are made while `locks.editing` is held."""

import time

from ckptd.model.layout import STATE
from ckptd.model.sighting import Sighting
from ckptd.model.stored import JournalEntry, Pins
from ckptd.store import journal, records
from ckptd.store.directory import Directory

PINS = f"{STATE}/pins.json"


def read(run: Directory) -> dict[str, Sighting | None]:
    found = records.read(run, PINS, Pins)
    return found.pins if found else {}


def add(run: Directory, name: str, sighting: Sighting | None = None) -> bool:
    """Returns False if it was pinned already."""
    pins = read(run)
    records.write(run, PINS, Pins(pins={**pins, name: sighting or pins.get(name)}))
    if name not in pins:
        journal.append(run, JournalEntry(time=time.time(), event="pin", name=name))
    return name not in pins


def drop(run: Directory, name: str) -> bool:
    """Returns False if it was not pinned."""
    pins = read(run)
    if name not in pins:
        return False
    journal.append(run, JournalEntry(time=time.time(), event="unpin", name=name))
    records.write(run, PINS, Pins(pins={key: value for key, value in pins.items() if key != name}))
    return True
