"""Makes and removes the copies under one run's prefix. Each step survives a kill at any point.

A copy's keys are recorded as unfinished before its first object is written and until its last is deleted.
That record lets a later process clean up, and shows another run that the keys are taken.
"""

import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from ckptd.model.copies import FILES_ABOVE, Copy, is_url
from ckptd.model.errors import DamagedError, NewerStateError
from ckptd.model.run import digest
from ckptd.remote import manifest as manifests
from ckptd.remote.blanking import patches_for, values_by_file
from ckptd.remote.manifest import MANIFESTS, UNFINISHED, CopiedFile, CopyManifest, key_of
from ckptd.remote.protocol import Entry, Store, StoreError
from ckptd.remote.sources import ChangedError, Source
from ckptd.remote.transfer import Meter, for_each, hash_of, is_intact, send
from ckptd.store.files.access import allowed, guards


def _new_id() -> str:
    return os.urandom(6).hex()


class Prefix:
    def __init__(
        self,
        store: Store,
        like: Sequence[Path] = (),
        bandwidth: int | None = None,
        report: Callable[[int], None] = lambda _: None,
    ) -> None:
        """In a directory, manifests are no more readable than `like`. `report` gets each count of bytes."""
        self.store = store
        self._like = like
        self._sending, self._reading = Meter(bandwidth, report), Meter(bandwidth, report)

    def manifest(self, copy_id: str) -> CopyManifest | None:
        key = key_of(MANIFESTS, copy_id)
        entry = self.store.entry(key)
        return manifests.read(self.store, key, entry) if entry else None

    def record(self, manifest: CopyManifest) -> None:
        manifests.write(self.store, MANIFESTS, manifest, self._like)

    def unfinished(self, but: str = "") -> Iterator[CopyManifest]:
        for key, entry in self.store.entries(UNFINISHED).items():
            if key.endswith(".json") and key != key_of(UNFINISHED, but):
                with suppress(FileNotFoundError, PermissionError, DamagedError, NewerStateError):
                    yield manifests.read(self.store, key, entry)

    def objects_of(self, manifest: CopyManifest) -> dict[str, Entry]:
        """What lies at or below the copy's members now, whoever wrote it."""
        found: dict[str, Entry] = {}
        for member in manifest.members:
            if member in manifest.directories:
                found |= self.store.entries(manifest.key(member))
            elif entry := self.store.entry(manifest.key(member)):
                found[manifest.key(member)] = entry
        return found

    def is_free(self, manifest: CopyManifest) -> bool:
        keys = manifest.sizes.keys()
        # The records come first, since a run drops its record only once its objects are there.
        if any(not keys.isdisjoint(other.sizes) for other in self.unfinished(but=manifest.copy.id)):
            return False
        return not self.objects_of(manifest)

    def _is_object(self, key: str) -> bool:
        return self.store.entry(key) is not None

    def _claim(self, manifest: CopyManifest) -> CopyManifest:
        """Of two runs that want the same keys at once, at least one sees the other's record and gives way."""
        if manifest.copy.name != FILES_ABOVE and self.is_free(manifest):
            manifests.write(self.store, UNFINISHED, manifest, self._like)
            if self.is_free(manifest):
                return manifest
        manifest = replace(manifest, copy=replace(manifest.copy, place=f"copy-{manifest.copy.id}"))
        manifests.write(self.store, UNFINISHED, manifest, self._like)
        return manifest

    def put(self, source: Source) -> CopyManifest:
        """Send the files, check them, and then write the manifest. No object is overwritten."""
        copy = source.manifest.copy
        copy = replace(copy, id=copy.id or _new_id(), place="", created=time.time())
        manifest = self._claim(replace(source.manifest, copy=copy))
        top = Path("/" if is_url(self.store.location) else self.store.location)
        guards_above = cache(lambda directory: guards([directory], top))
        changed, values_in = set(copy.blanked), cache(values_by_file)

        def copied(file: CopiedFile) -> CopiedFile:
            key = manifest.key(file.path)
            with source.open(file) as reader:
                like = source.locate(source.paths[file.path])
                items = values_in(like.parent).get(like.name, ()) if like.suffix == ".distcp" else ()
                # A loose file with a credential is not chosen at all.
                patches = {} if copy.kind == "files" else patches_for(reader, items)
                changed.update([file.path] if patches else ())
                reader.seek(0)
                sent = send(self.store, key, file, reader, like, self._sending, patches)
                source.check(file, reader)
            if not self.store.checks(file.size):
                self._read_back(key, sent)
            readers = guards([like], like.parent) + guards_above(like.parent)
            return replace(sent, mode=sent.mode & (allowed(readers, sent.group) | 0o711))

        try:
            files = for_each(manifest.files, copied)
            copy = replace(manifest.copy, blanked=tuple(sorted(changed)))
            manifest = self._commit(replace(manifest, copy=copy), files)
        except Exception:
            # If the store is gone too, the record stays for the next attempt.
            with suppress(StoreError, OSError):
                self.discard(manifest)
            raise
        self.store.delete([key_of(UNFINISHED, copy.id)])
        return manifest

    def _read_back(self, key: str, file: CopiedFile) -> None:
        if not is_intact(self.store, key, file, self._reading):
            raise StoreError(f"{self.store.location}/{key} differs from what was sent: check that storage")

    def take(self, source: Store, manifest: CopyManifest, copy_id: str) -> None:
        """Have the store itself copy a copy, from another prefix or from other keys of this one."""
        files = tuple(replace(file, tag="") for file in manifest.files)
        new = self._claim(replace(manifest, copy=replace(manifest.copy, id=copy_id, place=""), files=files))

        def copy(file: CopiedFile) -> None:
            if not self.store.copy(source, manifest.key(file.path), key := new.key(file.path), file.size):
                self._read_back(key, file)

        for_each(files, copy)
        self._commit(new, files)
        self.store.delete([key_of(UNFINISHED, copy_id)])

    def move_to_own_keys(self, copy: Copy) -> None:
        """If they have come free since it was put aside."""
        manifest = self.manifest(copy.id) if copy.place and copy.name != FILES_ABOVE else None
        if manifest and self.is_free(replace(manifest, copy=replace(manifest.copy, place=""))):
            self.take(
                self.store, replace(manifest, copy=replace(manifest.copy, created=time.time())), _new_id()
            )
            self.remove(copy)

    def keep_only(self, manifest: CopyManifest, members: Collection[str]) -> None:
        """Remove the other files from a copy of small files."""
        if not members:
            self.remove(manifest.copy)
        elif others := set(manifest.members) - set(members):
            going = replace(manifest.only(others), copy=replace(manifest.copy, id=_new_id()))
            manifests.write(self.store, UNFINISHED, going, self._like)
            self.record(manifest.only(members))
            self.discard(going)

    def put_once(self, source: Source) -> Copy:
        """Like `put`, unless an earlier call has made a copy of the same bytes that is still sound."""
        hashes = {}
        for file in source.manifest.files:
            with source.open(file) as reader:
                hashes[file.path] = hash_of(reader)
        copy = source.manifest.copy
        for attempt in count():
            copy = replace(copy, id=digest(copy.lineage.run, copy.identity, hashes, attempt)[:12])
            if (earlier := self.manifest(copy.id)) is None:
                break
            if not self.damage(earlier, self.objects_of(earlier), reread=True):
                return earlier.copy
        return self.put(source.with_fields(copy=copy)).copy

    def _commit(self, manifest: CopyManifest, files: Sequence[CopiedFile]) -> CopyManifest:
        objects, tagged = self.objects_of(manifest), []
        for file in files:
            entry = objects.get(key := manifest.key(file.path))
            if entry is None or entry.size != file.size:
                raise StoreError(f"{self.store.location}/{key} is not as it was sent: check that storage")
            tagged.append(replace(file, tag=entry.tag))
        if not self._is_object(key_of(UNFINISHED, manifest.copy.id)):
            raise ChangedError(
                f"a run that goes on from this one has dropped the copy of {manifest.copy.name}"
            )
        size = sum(file.size for file in files)
        self.record(
            manifest := replace(manifest, files=tuple(tagged), copy=replace(manifest.copy, size=size))
        )
        return manifest

    def discard(self, unfinished: CopyManifest) -> None:
        """Delete what an unfinished copy or removal has left."""
        if not self._is_object(key_of(MANIFESTS, unfinished.copy.id)):
            self.store.abort(unfinished.sizes)
            objects = self.objects_of(unfinished)
            # An object that someone else has written under one of its keys stays.
            self.store.delete(
                [
                    key
                    for file in unfinished.files
                    if (entry := objects.get(key := unfinished.key(file.path)))
                    and entry.size == file.size
                    and file.tag in ("", entry.tag)
                ]
            )
        self.store.delete([key_of(UNFINISHED, unfinished.copy.id)])

    def remove(self, copy: Copy) -> None:
        """The manifest goes first, so that half a copy never counts."""
        if manifest := self.manifest(copy.id):
            manifests.write(self.store, UNFINISHED, manifest, self._like)
            self.store.delete([key_of(MANIFESTS, copy.id)])
            self.discard(manifest)

    def damage(self, manifest: CopyManifest, objects: dict[str, Entry], *, reread: bool) -> list[str]:
        """What is wrong with a copy. Without `reread`, only objects that were written since are read."""

        def is_trusted(file: CopiedFile) -> bool:
            return not reread and objects.get(manifest.key(file.path)) == Entry(file.size, file.tag)

        def problem(file: CopiedFile) -> str:
            key = manifest.key(file.path)
            with suppress(FileNotFoundError):
                if entry := objects.get(key):
                    if entry.size != file.size:
                        return f"{key} has {entry.size} bytes in place of {file.size}"
                    if is_intact(self.store, key, file, self._reading):
                        return ""
                    return f"{key} does not have the hash in its manifest"
            return f"{key} is missing"

        return list(
            filter(None, for_each([file for file in manifest.files if not is_trusted(file)], problem))
        )
