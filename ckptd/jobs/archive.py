"""Copies a checkpoint to the archive, and reads the copy back, before the checkpoint is removed."""

from ckptd.jobs.protocol import ActingDaemon, JobKind, Work
from ckptd.model.copies import ARCHIVE_RUN, Copy, Lineage, below, contents_of
from ckptd.model.jobs import Archive, Order, Outcome
from ckptd.model.run import digest
from ckptd.model.scores import packed
from ckptd.remote.directory import DirectoryStore
from ckptd.remote.prefix import Prefix
from ckptd.remote.sources import origin_of, source_of
from ckptd.remote.stores import open_store
from ckptd.store.files.run_directory import RunDirectory
from ckptd.store.state import FACTS


class ArchiveKind(JobKind[Archive]):
    rereads_inputs = True

    def perform(self, work: Work, job: Archive) -> Outcome:
        run, [checkpoint], origin = work.run, job.inputs, origin_of(work.run.path)
        if isinstance(store := open_store(job.destination), DirectoryStore):
            store.require_durable()
        prefix = Prefix(store, [run.locate(FACTS)])
        record = Copy(
            kind="checkpoint",
            name=checkpoint.name,
            time=checkpoint.time,
            # No mirror's run has this name, so none prunes the copy, even if the two share a prefix.
            lineage=Lineage(f"{ARCHIVE_RUN}{digest(str(run.path), *filter(None, [job.training]))[:8]}"),
            origin=origin,
            identity=checkpoint.identity,
            contents=contents_of(checkpoint),
            step=checkpoint.step,
            scores=packed(checkpoint.metrics),
            series=job.series_key,
            resumable=checkpoint.resumable,
        )
        for each in prefix.unfinished():
            if (each.copy.origin, each.copy.identity) == (origin, checkpoint.identity):
                prefix.discard(each)
        source = source_of(record, run, checkpoint.members, run.locate, expected=checkpoint.files)
        copy = prefix.put_once(
            source.with_fields(sighting=job.sighting, home_is_beside=run.home_path != run.path)
        )
        return Outcome(archived=below(job.destination, copy.path))

    def commit(
        self, daemon: ActingDaemon, run: RunDirectory, order: Order, job: Archive, outcome: Outcome
    ) -> None:
        daemon.facts.update(
            archived=daemon.facts.current.archived | {job.inputs[0].identity: outcome.archived}
        )
