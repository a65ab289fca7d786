"""The facts, the owner's record and the cache in a run's state directory."""

import json
from contextlib import suppress

from msgspec.structs import replace

from ckptd.model.errors import CkptdError
from ckptd.model.layout import STATE
from ckptd.model.scores import Alignment
from ckptd.model.stored import Facts, Owner
from ckptd.store import accumulators, records
from ckptd.store.directory import Directory

FACTS = f"{STATE}/facts.json"
OWNER = f"{STATE}/owner.json"
# A daemon that changed nothing but who acts. It is only for show, so a restart waits for no fsync.
_SUCCESSOR = f"{STATE}/successor.json"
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


def write_facts(run: Directory, facts: Facts) -> None:
    records.write(run, FACTS, facts)


def read_owner(run: Directory) -> Owner | None:
    owner = records.read(run, OWNER, Owner)
    with suppress(CkptdError):
        if owner and (successor := records.read(run, _SUCCESSOR, Owner)):
            return replace(owner, host=successor.host, pid=successor.pid, since=successor.since)
    return owner


def write_owner(run: Directory, owner: Owner) -> None:
    # First, since ext4 flushes a file that is renamed over another.
    run.delete(_SUCCESSOR)
    with suppress(CkptdError):
        last = records.read(run, OWNER, Owner)
        if last and replace(last, host=owner.host, pid=owner.pid, since=owner.since) == owner:
            run.write(_SUCCESSOR, records.encode(replace(owner, policy={}, inherited=())), durable=False)
            return
    records.write(run, OWNER, owner)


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
