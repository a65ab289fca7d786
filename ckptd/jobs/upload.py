"""Does the next piece of a mirror's plan: it looks at the mirror, removes, uploads, and looks again."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ckptd.jobs.protocol import ActingDaemon, JobKind, Work
from ckptd.jobs.small_files import MAX_FILE_BYTES, choose, places_of, small_files
from ckptd.jobs.upload_unnumbered import checked_source, following
from ckptd.model.copies import ARCHIVE_RUN, Copy, Lineage, Listed, MirrorState, below, is_url, shared_ids
from ckptd.model.errors import CkptdError
from ckptd.model.health import Health
from ckptd.model.jobs import Order, Outcome, Upload
from ckptd.model.layout import STATE
from ckptd.model.run import Checkpoint, stamp_of
from ckptd.model.stored import Facts
from ckptd.policy.health import fault_of
from ckptd.remote import listing
from ckptd.remote.catalogue import catalogue_of
from ckptd.remote.manifest import CopyManifest, newest_files
from ckptd.remote.marker import MarkedDirectory
from ckptd.remote.prefix import Prefix
from ckptd.remote.protocol import NotDurableError, RefusedError
from ckptd.remote.sources import ChangedError, Source, origin_of, source_of
from ckptd.remote.stores import open_store
from ckptd.store.files import records
from ckptd.store.files.directory import Directory
from ckptd.store.files.run_directory import RunDirectory
from ckptd.store.state import FACTS

# The run that this one goes on from may be alive, so the objects of its unfinished copies stay for a while.
_ABANDONED_AFTER = 86400.0
_TABLES = (".csv", ".tsv", ".jsonl", ".npy", ".parquet")


class UploadKind(JobKind[Upload]):
    rereads_inputs = True
    if_input_changed = "the mirror is looked at again"

    def perform(self, work: Work, job: Upload) -> Outcome:
        try:
            visit = _Visit(work, job)
            return Outcome(mirror=visit.carry_out(), health=visit.health)
        except ChangedError as error:
            return Outcome(error=str(error), transient=True)
        except NotDurableError as error:
            # Until the copies are seen again, no checkpoint is removed on the strength of one.
            had_copies = job.state.had_copies or bool(job.state.listed)
            state = replace(job.state, listed=(), is_current=False, had_copies=had_copies)
            return Outcome(error=str(error), is_refused=True, mirror=state)
        except RefusedError as error:
            return Outcome(error=str(error), is_refused=True)
        except OSError as error:
            # A full mirror says nothing of the room on the run's own disk.
            return replace(Outcome.of(error), no_room=False)

    def commit(
        self, daemon: ActingDaemon, run: RunDirectory, order: Order, job: Upload, outcome: Outcome
    ) -> None:
        state = outcome.mirror
        assert state
        daemon.facts.update(mirror=state)
        before, after = ({each.copy.id: each.copy for each in one.listed} for one in (job.state, state))
        sent = {
            each.identity
            for each in (*job.uploads, *(record for record, _ in (*job.unnumbered, *job.averages)))
        }
        for copy in (each for each in after.values() if each.id not in before and each.identity in sent):
            if copy.lineage.run == state.lineage.run:
                where = below(state.location, copy.path)
                daemon.say("info", "mirrored", to=where, step=copy.step, bytes=copy.size)
        for copy, reason in job.removals:
            if copy.id not in after:
                where = below(state.location, copy.path)
                daemon.say("info", "removed from the mirror", copy=where, step=copy.step, reason=reason)


def _gist(listed: Iterable[Listed]) -> dict[str, tuple[Copy, str]]:
    return {each.copy.id: (each.copy, each.damage) for each in listed if each.copy.kind != "files"}


def _versions(manifest: CopyManifest) -> dict[str, object]:
    """By path: what tells one version of a small file or a symlink from the next."""
    found = {each.path: (each.size, each.mtime_ns) for each in manifest.files} | manifest.links
    return {path: (each, manifest.pointers.get(path)) for path, each in found.items()}


def _states_around(work: Work) -> Iterator[MirrorState]:
    """What this run and its neighbours last saw. A new run learns from them that a mirror is missing."""
    root = Path(work.order.root)
    depths = range(len(work.run.path.relative_to(root).parts) + 1)
    others = (each.parent.parent for depth in depths for each in root.glob("*/" * depth + FACTS))
    for home in {work.run.home_path, *others}:
        with suppress(OSError, CkptdError), Directory.open(home) as directory:
            if (facts := records.read(directory, FACTS, Facts)) and facts.mirror:
                yield facts.mirror


class _Visit:
    def __init__(self, work: Work, job: Upload) -> None:
        self._work, self._run, self._job = work, work.run, job
        self._lineage, self._listed = job.state.lineage, list(job.state.listed)
        self._problems: list[str] = []
        self._spoiled, self._left_out = set(job.state.spoiled), job.state.left_out
        # By stamp, of the unnumbered weights.
        self.health: dict[str, Health] = {}
        location = job.state.location
        if not is_url(location) and Path(os.path.realpath(location)).is_relative_to(work.order.root):
            raise RefusedError(f"{location} leads into {work.order.root}: the mirror must be outside it")
        store = (
            open_store(location)
            if is_url(location)
            else MarkedDirectory(Path(location), Path(job.to), _states_around(work))
        )
        self._prefix = Prefix(store, [self._run.locate(FACTS)], job.bandwidth)

    def carry_out(self) -> MirrorState:
        job, started = self._job, time.time()
        if job.earlier:
            self._bring_along(job.earlier)
        self._look()
        if self._lineage.run:
            self._tidy()
            self._change()
            self._look()
        else:
            # Nothing is written until the daemon has stored this name, or a kill would orphan the copies.
            self._lineage = Lineage(os.urandom(6).hex(), self._ancestors())
            if self._lineage.ancestors:
                self._look()
        return MirrorState(
            location=job.state.location,
            lineage=self._lineage,
            listed=tuple(self._listed),
            checked_at=started,
            is_current=bool(job.state.lineage.run),
            state_path=str(self._run.locate(STATE)),
            inode=job.inode,
            emptied_at=job.emptied_at,
            problems=tuple(self._problems),
            spoiled=tuple(sorted(self._spoiled)),
            left_out=self._left_out,
            marked_root="" if is_url(job.to) else job.to,
        )

    def _look(self) -> None:
        self._listed, self._problems = listing.look(self._prefix, self._lineage, self._listed)

    def _bring_along(self, earlier: MirrorState) -> None:
        """The run's copies follow it to a new prefix. They leave the old one if its directory was renamed."""
        is_moved = not self._is_copy_of(earlier)
        if not is_moved and earlier.inode != self._job.inode:
            return
        old = Prefix(open_store(earlier.location), [self._run.locate(FACTS)])
        found = catalogue_of(old.store).manifests
        own = [each for each in found if earlier.lineage.has(each.copy) and not each.damage]
        for each in own:
            if not self._prefix.manifest(each.copy.id) and not old.damage(
                each, old.objects_of(each), reread=False
            ):
                self._prefix.take(old.store, each, each.copy.id)
        shared = shared_ids(earlier.lineage, (each.copy for each in found))
        for each in own if is_moved else ():
            if each.copy.id not in shared and self._prefix.manifest(each.copy.id):
                old.remove(each.copy)

    def _ancestors(self) -> dict[str, float]:
        """What was fetched, and what this same directory uploaded before its state was moved or lost."""
        job, ancestors = self._job, dict(self._job.ancestors)
        origins = {origin_of(self._run.path)}
        is_moved = bool(job.state.state_path) and not self._is_copy_of(job.state)
        for copy in (each.copy for each in self._listed if each.copy.identity in job.fingerprints):
            manifest = self._prefix.manifest(copy.id) if is_moved or copy.origin in origins else None
            fingerprint = manifest.sighting.fingerprint if manifest and manifest.sighting else ""
            if manifest and fingerprint == job.fingerprints[copy.identity]:
                for run, until in copy.lineage.up_to(copy.time).items():
                    ancestors[run] = max(until, ancestors.get(run, 0.0))
        return ancestors

    def _is_copy_of(self, state: MirrorState) -> bool:
        """Whether the directory that the state was made in is still there."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return os.stat(state.state_path).st_ino == state.inode
        return False

    def _tidy(self) -> None:
        """Free what a kill has left. This run has one upload at a time, so none of its own is under way."""
        for each in self._prefix.unfinished():
            copy, run = each.copy, each.copy.lineage.run
            is_from_here = copy.origin == origin_of(self._run.path) and not run.startswith(ARCHIVE_RUN)
            is_abandoned = is_from_here or time.time() - copy.created > _ABANDONED_AFTER
            if run == self._lineage.run or (run in self._lineage.ancestors and is_abandoned):
                self._prefix.discard(each)
            elif (run in self._lineage.ancestors or is_from_here) and not self._job.state.is_current:
                # If that run is alive after all, it sends the file again. So this is done only at a start.
                self._prefix.store.abort(each.sizes)

    def _change(self) -> None:
        job = self._job
        # The plan counted on the other copies, so it holds only if the mirror is as it was.
        if _gist(self._listed) == _gist(job.state.listed):
            for copy in job.updates:
                if manifest := self._prefix.manifest(copy.id):
                    self._prefix.record(replace(manifest, copy=copy))
                    self._listed = [each for each in self._listed if each.copy.id != copy.id]
            for copy, _ in job.removals:
                self._prefix.remove(copy)
            for copy in job.displaced:
                self._prefix.move_to_own_keys(copy)
        # They go first, so that a checkpoint never counts without them.
        self._send_small_files()
        for record, weights in job.unnumbered:
            if self._lacks(record):
                self._send_unnumbered(record, weights)
        for record, checkpoint in zip(job.uploads, job.inputs, strict=True):
            if self._lacks(record):
                members = (*checkpoint.members, *self._tables_in(checkpoint))
                source = source_of(record, self._run, members, self._run.locate, expected=checkpoint.files)
                self._put(source.with_fields(sighting=job.sightings.get(checkpoint.name)))
        for record, output in job.averages:
            if self._lacks(record):
                self._send_average(record, Path(output))

    def _tables_in(self, checkpoint: Checkpoint) -> Iterator[str]:
        """A removal leaves them behind, as it does plots. But a model may need its `labels.csv` to load."""
        is_divided = checkpoint.members[0].startswith(f"{checkpoint.path}/")
        for path in (
            (f"{checkpoint.path}/{name}" for name in self._run.names(checkpoint.path)) if is_divided else ()
        ):
            status = self._run.status(path) if path.endswith(_TABLES) else None
            if status and status.st_size <= MAX_FILE_BYTES and path not in checkpoint.members:
                yield path

    def _own(self, kind: str) -> list[Listed]:
        return [each for each in self._listed if each.copy.kind == kind and self._lineage.has(each.copy)]

    def _lacks(self, record: Copy) -> bool:
        """An attempt that failed later on may have made the copy. A damaged one makes way for the new."""
        same = (each for each in self._listed if each.copy.identity == record.identity)
        found = [each for each in same if each.copy.kind == record.kind and self._lineage.has(each.copy)]
        if any(each.copy.contents == record.contents and not each.damage for each in found):
            return False
        for each in found:
            if each.damage:
                self._prefix.remove(each.copy)
        return True

    def _put(self, source: Source) -> Copy:
        copy = replace(source.manifest.copy, lineage=self._lineage, origin=origin_of(self._run.path))
        is_beside = self._run.home_path != self._run.path
        return self._prefix.put(source.with_fields(copy=copy, home_is_beside=is_beside)).copy

    def _send_unnumbered(self, record: Copy, weights: Checkpoint) -> None:
        key, from_snapshot = self._job.weights_key, record.name in self._spoiled
        copies = sorted((each.copy for each in self._own("checkpoint")), key=lambda each: each.time)
        earlier = [each.id for each in copies if each.name == record.name]
        try:
            with checked_source(self._run, record, weights, key, from_snapshot=from_snapshot) as (
                source,
                health,
            ):
                self.health[weights.stamp] = health
                if not fault_of(health):
                    self._put(following(source, list(filter(None, map(self._prefix.manifest, earlier[-2:])))))
        except ChangedError:
            self._spoiled.add(record.name)

    def _send_average(self, record: Copy, output: Path) -> None:
        above = record.name.rpartition("/")[0]
        with self._run.output_directory(output.parent) as place:
            files = list(place.files(output.name))
            if stamp_of(files) != record.identity:
                raise ChangedError(f"{output.name} was replaced before it was copied")
            members = [output.name, f"{output.name}.json"]
            self._put(
                source_of(record, place, members, place.path.joinpath, lambda path: f"{above}/{path}", files)
            )

    def _send_small_files(self) -> None:
        job, root = self._job, Path(self._work.order.root)
        has_saved = any(each.copy.lineage.run == self._lineage.run for each in self._listed)
        if job.small_files is None or not (has_saved or job.uploads or job.unnumbered):
            return
        self._left_out = {}
        with places_of(self._run, root, job.small_files) as places:
            for name, (directory, wanted) in places.items():
                chosen = choose(directory, root, wanted)
                self._left_out |= chosen.past_limit
                self._replace_files(small_files(name, directory, chosen.paths, wanted))

    def _replace_files(self, source: Source) -> None:
        """Send those that have changed, and remove the versions that they replace."""
        now = source.manifest
        own = [each for each in self._own("files") if each.copy.name == now.copy.name]
        stored = {each.copy.id: one for each in own if (one := self._prefix.manifest(each.copy.id))}
        sound = (stored[each.copy.id] for each in own if each.copy.id in stored and not each.damage)
        versions = _versions(now)
        unchanged = {
            each.copy.id: [path for path, version in _versions(each).items() if versions.get(path) == version]
            for each in newest_files(sound, self._lineage.run, now.copy.name)
        }
        changed = versions.keys() - {path for paths in unchanged.values() for path in paths}
        # No object is overwritten, so they are put aside until their own keys are free.
        sent = self._put(source._replace(manifest=now.only(changed))) if changed else None
        shared = shared_ids(self._lineage, (each.copy for each in self._listed))
        for key, each in stored.items():
            if each.copy.lineage.run == self._lineage.run or key not in shared:
                self._prefix.keep_only(each, unchanged.get(key, ()))
        if sent:
            self._prefix.move_to_own_keys(sent)
