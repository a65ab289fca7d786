"""The facts, the owner's record and the cache in a run's state directory."""

import json
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from ckptd.model.errors import CkptdError
from ckptd.model.layout import STATE
from ckptd.model.scores import Alignment
from ckptd.model.stored import Facts, Owner
from ckptd.store import accumulators, records
from ckptd.store.directory import Directory, unless_full

FACTS = f"{STATE}/facts.json"
OWNER = f"{STATE}/owner.json"
STANDBY = f"{STATE}/standby.json"
_CACHE = f"{STATE}/cache.json"


def inode(run: Directory) -> int:
    status = run.status(STATE)
    return status.st_ino if status else 0


def read_facts(run: Directory) -> Facts | None:
    facts = records.read(run, FACTS, Facts)
    if facts:
        # Every checkpoint of a series is stored with the same alignments. In memory one copy will do.
        shared: dict[tuple[Alignment, ...], tuple[Alignment, ...]] = {}
        for name, sighting in facts.sightings.items():
            if scores := sighting.scores:
                alignments = shared.setdefault(scores.alignments, scores.alignments)
                facts.sightings[name] = replace(sighting, scores=replace(scores, alignments=alignments))
    return facts


class StoredFacts:
    """A run's facts. The daemon that owns them keeps them in memory, and anyone else reads them anew."""

    def __init__(self) -> None:
        self.current = self._saved = Facts()
        self.owned = False

    def load(self, run: Directory) -> None:
        self.current = self._saved = read_facts(run) or Facts()

    @property
    def has_stored_sightings(self) -> bool:
        return bool(self._saved.sightings)

    def update(self, **changes: Any) -> None:
        self.current = replace(self.current, **changes)

    def save(self, run: Directory) -> None:
        """On a full disk they stay in memory, so that the daemon can still free space."""
        if self.current != self._saved:
            with unless_full():
                records.write(run, FACTS, self.current)
                self._saved = self.current


def read_owner(run: Directory) -> Owner | None:
    return records.read(run, OWNER, Owner)


def read_cache(run: Directory) -> object:
    with suppress(CkptdError, OSError, ValueError, RecursionError):
        return json.loads(run.read(_CACHE, records.MAX_RECORD_BYTES) or b"null")
    return None


def write_cache(run: Directory, cache: object) -> None:
    with suppress(OSError):
        run.write(_CACHE, json.dumps(cache).encode(), durable=False)


def sweep(run: Directory) -> None:
    """Delete what a crash left half written. The caller holds the lease and `locks.editing`."""
    for name in (STATE, accumulators.RUNNING):
        with suppress(FileNotFoundError), run.child(name) as directory:
            directory.sweep()
    accumulators.sweep(run)
