"""Writes a checkpoint's file anew without its optimizer state. The original goes to the trash."""

import os
from pathlib import Path

from msgspec.structs import replace

from ckptd import averaging
from ckptd.jobs.protocol import ActingDaemon, JobKind, Work
from ckptd.model.errors import CkptdError
from ckptd.model.jobs import Order, Outcome, Slim
from ckptd.model.run import stamp_of
from ckptd.store.removal import entry_for
from ckptd.store.run_directory import RunDirectory
from ckptd.store.staging import STAGED_COPY


class SlimKind(JobKind[Slim]):
    stages = True

    def perform(self, work: Work, job: Slim) -> Outcome:
        source = work.source(job.inputs[0])
        averaging.slim(source, Path(STAGED_COPY), weights_key=job.weights_key)
        status = source.lstat()
        os.utime(STAGED_COPY, ns=(status.st_atime_ns, status.st_mtime_ns))
        work.finalise(Path(STAGED_COPY))
        return Outcome()

    def commit(
        self, daemon: ActingDaemon, run: RunDirectory, order: Order, job: Slim, outcome: Outcome
    ) -> None:
        """Swap the slim copy in, if the plan still wants that."""
        original, plan, facts = job.inputs[0], daemon.current_plan(), daemon.facts
        wanted = [
            each
            for each in (plan.decisions if plan else ())
            if each.slim and each.checkpoint.stamp == original.stamp
        ]
        if not wanted:
            return
        staged = f"{order.staging}/{STAGED_COPY}"
        slim = [replace(file, path=original.source) for file in run.files(staged)]
        sighting = facts.current.sightings[original.name]
        sighting = replace(sighting, stamps=(*sighting.stamps, stamp_of(slim)))
        # On record first, so that the new file is never taken for an overwrite.
        facts.update(sightings=facts.current.sightings | {original.name: sighting})
        facts.save(run)
        if not daemon.remove(run, wanted[0], entry_for(wanted[0], facts.current), staged):
            raise CkptdError(f"{original.name} could not be replaced by its slim copy")
