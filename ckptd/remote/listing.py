"""One look at a run's prefix: which copies are there, and whether this run's own are still whole."""

from bisect import bisect_left
from collections.abc import Sequence

from msgspec.structs import replace

from ckptd.model.copies import Lineage, Listed
from ckptd.model.run import digest
from ckptd.model.text import listed
from ckptd.remote.catalogue import manifest_entries, read_all
from ckptd.remote.manifest import MANIFESTS, CopyManifest, key_of
from ckptd.remote.prefix import Prefix
from ckptd.remote.protocol import Entry, OddKeyError


def look(prefix: Prefix, lineage: Lineage, before: Sequence[Listed]) -> tuple[list[Listed], list[str]]:
    """The copies, and why other manifests cannot be used. Only what has changed since `before` is read."""
    # The manifests are listed first, since a copy's objects are all there by the time that its manifest is.
    entries = manifest_entries(prefix.store.entries(MANIFESTS))
    objects = _objects(prefix, entries)
    keys = sorted(objects)

    def objects_tag(members: Sequence[str]) -> str:
        # "0" is the character after "/".
        inside = (keys[bisect_left(keys, f"{each}/") : bisect_left(keys, f"{each}0")] for each in members)
        return digest(*((key, objects.get(key)) for group in (members, *inside) for key in group))

    found = {
        key: each
        for each in before
        if digest(entries.get(key := key_of(MANIFESTS, each.copy.id))) == each.manifest_tag
        and (not lineage.has(each.copy) or each.objects_tag == objects_tag(each.members))
    }
    changed = read_all(prefix.store, {key: entry for key, entry in entries.items() if key not in found})
    for manifest in changed.manifests:
        key, members = key_of(MANIFESTS, manifest.copy.id), tuple(map(manifest.key, manifest.members))
        found[key] = Listed(manifest.copy, digest(entries[key]))
        if lineage.has(manifest.copy):
            damage = _damage(prefix, manifest, objects)
            found[key] = replace(found[key], members=members, objects_tag=objects_tag(members), damage=damage)
    copies = [
        replace(each, is_displaced=_is_displaced(prefix, each, objects)) if lineage.has(each.copy) else each
        for each in found.values()
    ]
    return sorted(copies, key=lambda each: (each.copy.created, each.copy.id)), changed.problems


def _objects(prefix: Prefix, manifests: dict[str, Entry]) -> dict[str, Entry]:
    try:
        return prefix.store.entries()
    except OddKeyError:
        # Copy by copy takes more requests, and passes a stranger's objects by.
        copies = map(prefix.objects_of, read_all(prefix.store, manifests).manifests)
        return {key: entry for objects in copies for key, entry in objects.items()}


def _damage(prefix: Prefix, manifest: CopyManifest, objects: dict[str, Entry]) -> str:
    if damage := prefix.damage(manifest, objects, reread=bool(manifest.damage)):
        return listed(damage, 3)
    files = tuple(replace(file, tag=objects[manifest.key(file.path)].tag) for file in manifest.files)
    if files != manifest.files or manifest.damage:
        # The same bytes were written again, as when a bucket is moved. They need not be read each time.
        prefix.record(replace(manifest, files=files, damage=""))
    return ""


def _is_displaced(prefix: Prefix, found: Listed, objects: dict[str, Entry]) -> bool:
    copy = found.copy
    if copy.kind != "average" or not copy.place or copy.name in objects:
        return False
    manifest = prefix.manifest(copy.id)
    return manifest is not None and prefix.is_free(replace(manifest, copy=replace(copy, place="")))
