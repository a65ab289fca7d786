"""The facts, the owner's record and the cache in a run's state directory."""

import json
from contextlib import suppress

from ckptd.model.errors import CkptdError
from ckptd.model.layout import STATE
from ckptd.model.stored import Findings, Owner
from ckptd.store import accumulators, records
from ckptd.store.directory import Directory

FACTS = f"{STATE}/facts.json"
OWNER = f"{STATE}/owner.json"
_CACHE = f"{STATE}/cache.json"


def inode(run: Directory) -> int:
    status = run.status(STATE)
    return status.st_ino if status else 0


def read_findings(run: Directory) -> Findings | None:
    return records.read(run, FACTS, Findings)


def write_findings(run: Directory, findings: Findings) -> None:
    records.write(run, FACTS, findings)


def read_owner(run: Directory) -> Owner | None:
    return records.read(run, OWNER, Owner)


def write_owner(run: Directory, owner: Owner) -> None:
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
