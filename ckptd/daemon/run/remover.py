"""Carries out what a plan says of checkpoints and the trash: holds, purges, removals and slimming."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from ckptd.daemon.run.lease import RunLease
from ckptd.daemon.run.log import RunLog
from ckptd.daemon.run.next_pass import RETRY_AFTER, NextPass
from ckptd.model.context import FailedWrite
from ckptd.model.errors import NO_ROOM, explained
from ckptd.model.plan import Decision, Plan
from ckptd.model.run import Run, stamp_of
from ckptd.model.stored import Obstacle, TrashEntry
from ckptd.store import held, placeholders, removal, trash
from ckptd.store.files import change_times, locks
from ckptd.store.files.directory import Directory
from ckptd.survey.survey import Survey
from ckptd.survey.surveyor import Surveyor


class Remover:
    def __init__(self, surveyor: Surveyor, lease: RunLease, log: RunLog, next_pass: NextPass) -> None:
        self._surveyor, self._facts = surveyor, surveyor.facts
        self._lease, self._log, self._next_pass = lease, log, next_pass
        # A write that found the disk full since the last look.
        self.failed_write: FailedWrite | None = None
        self._first_pass_announced_at: float | None = None
        # How often it has renewed change times, which a job must not take for a change of its inputs.
        self.renewals = 0
        # By name: the change times that it has given checkpoints since the last look.
        self._ctimes: dict[str, int] = {}

    def carry_out(self, directory: Directory, survey: Survey) -> set[str]:
        """Returns the names of the checkpoints that it changed."""
        self._ctimes = {}
        # After `prune`, nothing would ever release a hard link.
        if not survey.context.pruning:
            self._hold(directory, survey.plan)
        self._put_back(directory, survey)
        self._purge(directory, survey.plan)
        return self._remove_all(directory, survey)

    def recover(self, directory: Directory) -> None:
        try:
            with locks.editing(directory):
                trash.recover(directory)
            self._log.forget("trash")
        except OSError as error:
            self._trash_failed(error)

    def _trash_failed(self, error: OSError) -> None:
        reason = f"{explained(error)}; it will be tried again"
        self._log.say_once("trash", "warning", "trash not emptied", reason=reason)
        self._next_pass.within(RETRY_AFTER)

    def _hold(self, directory: Directory, plan: Plan) -> None:
        failure = ""
        try:
            if changed := held.synchronise(directory, plan):
                self.renew_newest(directory, plan.run, changed)
        except FileNotFoundError:
            self._next_pass.within(0.0, unfinished=True)
        except OSError as error:
            failure = error.strerror or explained(error)
        if failure != self._facts.current.hold_failure:
            self._facts.update(hold_failure=failure)
            self._next_pass.within(0.0, unfinished=True)

    def _put_back(self, directory: Directory, survey: Survey) -> None:
        """Give the trainer's own rotation what it will delete next, from the trash or as a placeholder."""
        plan = survey.plan
        trashed = {each.path: each for each in survey.context.trash if each.sighting and not each.slimmed}
        for save in plan.put_back:
            entry = trashed.get(save.name)
            if entry and entry.sighting:
                # On record first, so that it is never taken for a new save.
                self._facts.update(sightings=self._facts.current.sightings | {save.name: entry.sighting})
                self._facts.save(directory)
            with locks.editing(directory):
                if entry:
                    trash.put_back(directory, entry)
                else:
                    placeholders.make(directory, save)
            reason = "the trainer will delete it, and would fail if it were gone"
            path = str(plan.run.locate(save.name))
            self._log.say("info", "put back" if entry else "placeholder", checkpoint=path, reason=reason)
        if spare := plan.spare_placeholders:
            rotations = {
                key: replace(
                    one,
                    queue=tuple(
                        replace(each, place="removed") if each in spare else each for each in one.queue
                    ),
                )
                for key, one in self._facts.current.rotations.items()
            }
            self._facts.update(rotations=rotations)
            placeholders.delete(directory, (member for save in spare for member in save.members))
        if plan.put_back:
            self.renew_newest(directory, plan.run, ())
        self._next_pass.within(0.0 if plan.put_back or spare else None, unfinished=True)

    def renew_newest(self, directory: Directory, run: Run, changed: Sequence[str]) -> None:
        """What ckptd itself does to change times is no reason to read a checkpoint again."""
        newest = (
            each.checkpoints[-1].members[0] for each in run.series if each.checkpoints and not each.superseded
        )
        change_times.renew_newest(directory, (*newest, *changed))
        self.renewals += 1
        health = dict(self._facts.current.health)
        for each in run.checkpoints:
            if (known := health.get(each.stamp)) and known.ctime_ns in (
                each.ctime_ns,
                self._ctimes.get(each.name),
            ):
                self._ctimes[each.name] = change_times.of(directory, each)
                health[each.stamp] = replace(known, ctime_ns=self._ctimes[each.name])
        self._facts.update(health=health)

    def _purge(self, directory: Directory, plan: Plan) -> None:
        """An entry that cannot be deleted does not hold up the others."""
        for each in plan.purges:
            try:
                with locks.editing(directory):
                    purged = trash.purge(directory, each.entry, each.reason)
            except OSError as error:
                self._trash_failed(error)
                continue
            self._next_pass.within(0.0, unfinished=True)
            if purged:
                path = str(plan.run.locate(each.entry.path))
                self._log.say("info", "purge", checkpoint=path, reason=each.reason, bytes=each.entry.frees)

    def _remove_all(self, directory: Directory, survey: Survey) -> set[str]:
        plan, first_pass_at = survey.plan, survey.context.facts.first_pass_at
        # The averages go first, since a run's checkpoints are the evidence for its sweep's verdict.
        decisions = (*plan.leftovers, *plan.decisions)
        if any(each.remove or each.slim for each in decisions) and self._surveyor.has_new_references():
            self._next_pass.within(0.0, unfinished=True)
            return set()
        if first_pass_at != self._first_pass_announced_at and any(each.first_pass for each in plan.removals):
            self._first_pass_announced_at = first_pass_at
            self._log.first_pass(plan)
        gone = set()
        for decision in decisions:
            if (decision.remove and not decision.waits_for) or (
                decision.slim and decision.checkpoint.optimizer_members
            ):
                try:
                    entry = removal.entry_for(decision, self._facts.current)
                    if self.remove(directory, plan.run, decision, entry):
                        gone.add(decision.checkpoint.name)
                except OSError as error:
                    if error.errno not in NO_ROOM:
                        raise
                    # The next plan knows of it, and makes room.
                    self.failed_write = FailedWrite()
                    repeated = survey.context.failed_write is not None
                    self._next_pass.within(RETRY_AFTER if repeated else 0.0, unfinished=not repeated)
                    break
        if gone:
            self._next_pass.within(0.0, unfinished=True)
            removed = gone & {each.checkpoint.name for each in plan.removals}
            sightings = self._facts.current.sightings
            self._facts.update(
                sightings={name: each for name, each in sightings.items() if name not in removed}
            )
        return gone

    def remove(
        self, directory: Directory, run: Run, decision: Decision, entry: TrashEntry, replacement: str = ""
    ) -> bool:
        """Returns False if a last look shows that it must wait."""
        topic = f"obstacle {entry.name}"
        # A pass that a hung mount has held up may have outlasted the lease.
        if not self._lease.still_holds(directory):
            self._next_pass.within(0.0, unfinished=True)
            return False
        if decision.slim and not replacement:
            self._remember_what_stays(directory, entry)
        if obstacle := removal.remove(directory, decision, entry, replacement):
            self._log.say_once(
                topic, "info", "removal waits", **self._log.about(decision.checkpoint), reason=obstacle
            )
            self._next_pass.within(RETRY_AFTER)
            obstacles = self._facts.current.obstacles
            since = obstacles[entry.name].since if entry.name in obstacles else time.time()
            self._facts.update(obstacles=obstacles | {entry.name: Obstacle(obstacle, since)})
            return False
        self._log.forget(topic)
        self._log.removed(decision, entry)
        if decision.slim:
            self.renew_newest(directory, run, decision.checkpoint.members)
        return True

    def _remember_what_stays(self, directory: Directory, entry: TrashEntry) -> None:
        """A directory that loses files is on record first, so that it is never taken for a new save."""
        going = {file.path for member in entry.members for file in directory.files(member)}
        stamp = stamp_of(file for file in directory.files(entry.path) if file.path not in going)
        sightings = self._facts.current.sightings
        if (sighting := sightings.get(entry.name)) and stamp not in sighting.stamps:
            sighting = replace(sighting, stamps=(*sighting.stamps, stamp))
            self._facts.update(sightings=sightings | {entry.name: sighting})
            self._facts.save(directory)
