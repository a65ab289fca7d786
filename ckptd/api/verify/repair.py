"""`ckptd verify --repair`: puts a good copy in the place of a damaged checkpoint, which goes to the trash."""

import time
from collections.abc import Sequence

from ckptd.api import saves
from ckptd.api.fetch.bring import STAGING
from ckptd.api.trash.from_copies import manifest_of, split_copy
from ckptd.jobs.verify import check
from ckptd.model.copies import copied_path
from ckptd.model.errors import DamagedError
from ckptd.model.health import after
from ckptd.model.layout import PINNED_COPIES
from ckptd.model.plan import Decision, Reason
from ckptd.model.run import Checkpoint
from ckptd.model.stored import JournalEntry, health_of
from ckptd.policy.retention.trash import for_a_day
from ckptd.remote import download
from ckptd.remote.stores import open_store
from ckptd.store import held, journal, pin_copies, removal, trash
from ckptd.store.files import access, change_times, locks
from ckptd.store.files.directory import Directory
from ckptd.store.files.run_directory import RunDirectory
from ckptd.store.scratch import staging_in
from ckptd.survey.survey import Survey

_DAMAGED = Reason("damaged", "it was damaged, and a good copy has taken its place")


def repair(survey: Survey, checkpoint: Checkpoint, copy: str) -> None:
    """The copy is staged and checked first. It has the times of the original, and so is the same save."""
    with saves.with_home(survey) as run, staging_in(run, STAGING) as staging:
        with staging.child("repair", create=True) as staged:
            members = _stage(survey, run, checkpoint, copy, staged)
            decision = for_a_day(
                Decision(checkpoint=checkpoint, series="", remove=True, why=(_DAMAGED,)), 0.0
            )
            with locks.editing(run):
                held.drop(run, checkpoint.members)
                trash.remove(run, removal.entry_for(decision, survey.context.facts))
                # One that only a link kept goes back to where that was.
                prefix = checkpoint.path.removesuffix(copied_path(checkpoint.path))
                for member in reversed(members):
                    if run.status(prefix + member) is None:
                        staged.move(member, run, prefix + member)
                line = JournalEntry(
                    time=time.time(), event="restore", name=checkpoint.name, reasons=(f"from {copy}",)
                )
                journal.append(run, line)
        change_times.renew_newest(run, members)


def _stage(
    survey: Survey, run: RunDirectory, checkpoint: Checkpoint, copy: str, staged: Directory
) -> Sequence[str]:
    for pinned in survey.context.pin_copies:
        if copy == str(run.locate(pin_copies.path_of(pinned))):
            for file in checkpoint.files:
                run.copy(f"{PINNED_COPIES}/{pinned.id}/files/{file.path}", staged, copied_path(file.path))
            sources = access.guards((run.locate(file.path) for file in checkpoint.files), run.path)
            access.finalise(staged.path, sources, run.owner.st_gid)
            earlier = health_of(survey.context.facts, checkpoint.name, checkpoint.stamp)
            found = after(
                earlier,
                check(
                    lambda path: staged.path / copied_path(path),
                    checkpoint,
                    survey.policy.weights_key,
                    full=True,
                ),
            )
            if damage := found.damage or found.optimizer_damage:
                raise DamagedError(f"{copy} is damaged too: {damage}")
            return list(map(copied_path, checkpoint.members))
    location, path = split_copy(copy, checkpoint.name)
    manifest = manifest_of(
        store := open_store(location), path, JournalEntry(time=0.0, event="remove", name=checkpoint.name)
    )
    with staged.child("download", create=True) as downloaded:
        download.stage(store, manifest, manifest.files, downloaded, lambda _: None)
        download.publish(manifest, downloaded, staged)
    return manifest.members
