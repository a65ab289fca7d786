"""Finds the copies at or below a location, and checks them against their manifests."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from ckptd.model.copies import below
from ckptd.model.errors import CkptdError, DamagedError, NewerStateError, explained
from ckptd.model.text import listed
from ckptd.remote import manifest as manifests
from ckptd.remote.manifest import MANIFESTS, CopyManifest
from ckptd.remote.prefix import Prefix
from ckptd.remote.protocol import ColdError, Entry, Store
from ckptd.remote.stores import open_store

_READS_AT_ONCE = 8


class Catalogue(NamedTuple):
    """The copies under one run's prefix."""

    location: str
    manifests: list[CopyManifest]
    # Why each of the other manifests cannot be used.
    problems: list[str]


class Checked(NamedTuple):
    # The copy's URL or path. For a manifest that cannot be used, that of its run.
    location: str
    manifest: CopyManifest | None
    # Empty if it is sound.
    damage: list[str]
    # Why it could not be read, and so may or may not be sound.
    unread: str = ""


def manifest_entries(objects: dict[str, Entry]) -> dict[str, Entry]:
    return {
        key: entry
        for key, entry in objects.items()
        if key.rpartition("/")[0] == MANIFESTS and key.endswith(".json")
    }


def read_all(store: Store, entries: dict[str, Entry]) -> Catalogue:
    def read(key: str) -> CopyManifest | str | None:
        try:
            return manifests.read(store, key, entries[key])
        except FileNotFoundError:
            # Its run has removed it since the listing.
            return None
        except (DamagedError, NewerStateError, PermissionError, ColdError) as error:
            return explained(error)

    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        found = list(pool.map(read, sorted(entries)))
    usable = [each for each in found if isinstance(each, CopyManifest)]
    return Catalogue(store.location, usable, [each for each in found if isinstance(each, str)])


def catalogue_of(store: Store) -> Catalogue:
    return read_all(store, manifest_entries(store.entries(MANIFESTS)))


def runs_below(store: Store) -> list[str]:
    """The location of each run's prefix, which may be the store's own."""
    parts = (f"/{key}".rpartition(f"/{MANIFESTS}/") for key in store.entries() if key.endswith(".json"))
    return sorted({below(store.location, run.removeprefix("/")) for run, found, _ in parts if found})


def _mark(prefix: Prefix, manifest: CopyManifest, damage: str) -> None:
    """So that the run's daemon makes the copy again, and `fetch` passes it over. A reader may not write."""
    if damage != manifest.damage:
        with suppress(CkptdError, OSError):
            if current := prefix.manifest(manifest.copy.id):
                prefix.record(replace(current, damage=damage))


def verify(location: str, report: Callable[[int], None] = lambda _: None) -> Iterator[Checked]:
    """Read every copy at or below a location again. `report` gets each count of bytes that were read.

    The location may be a mirror or an archive, a run in one, or one copy.
    """
    store = open_store(location)
    runs, only = runs_below(store), ""
    above = store.location
    while not runs and (above := above.rpartition("/")[0]) and not above.endswith(":/"):
        if open_store(above).entries(MANIFESTS):
            runs, only = [above], store.location
    for run in runs:
        prefix = Prefix(open_store(run), report=report)
        found = catalogue_of(prefix.store)
        yield from (Checked(run, None, [problem]) for problem in found.problems)
        for manifest in sorted(found.manifests, key=lambda each: (each.copy.kind, each.copy.time)):
            if only in ("", where := below(run, manifest.copy.path)):
                try:
                    damage = prefix.damage(manifest, prefix.objects_of(manifest), reread=True)
                except ColdError as error:
                    yield Checked(where, manifest, [], str(error))
                    continue
                # A daemon may have removed it meanwhile, which is no damage.
                if not damage or prefix.manifest(manifest.copy.id):
                    _mark(prefix, manifest, listed(damage, 3))
                    yield Checked(where, manifest, damage)
