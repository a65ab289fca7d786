"""Looks after one run: surveys it, and acts on the plan. All of it happens on its watch's thread."""

import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ckptd.config.roots import Root
from ckptd.daemon import remover, results
from ckptd.daemon.events import Events, Level
from ckptd.daemon.lease import RunLease
from ckptd.daemon.queue import Queue
from ckptd.daemon.run_log import RunLog
from ckptd.model.errors import NO_ROOM, CkptdError, explained
from ckptd.model.jobs import AnyJob, Order, Outcome, Slim
from ckptd.model.plan import Decision
from ckptd.model.run import State, stamp_of
from ckptd.model.stored import TrashEntry
from ckptd.store import held, locks, outputs, staging, state, trash
from ckptd.store.directory import Directory
from ckptd.store.staging import PROGRESS, STAGED_COPY
from ckptd.survey.surveyor import Survey, Surveyor, foreign

# A standby tries the lease this often. Whatever had to wait is tried again this often too.
RETRY_AFTER = 5.0
_SECOND_TRY_AFTER = 0.1
_CACHE_EVERY = 60.0


class RunController:
    def __init__(
        self, path: Path, root: Root, remote: bool, queue: Queue, events: Events, dry_run: bool
    ) -> None:
        self.path = path
        self.root = root
        self.log = RunLog(events, path)
        self.lease = RunLease(self.log)
        self.survey: Survey | None = None
        # Seconds until it wants another pass whatever the disk does, and whether `--once` waits for that.
        self.next_pass_in: float | None = None
        self.unfinished = False
        # Bytes that a failed write has shown to be missing, whatever room the file system reports.
        self.shortfall = 0
        self.surveyor = Surveyor(path, root.path, root.label / path.relative_to(root.path), remote)
        self._queue = queue
        self._dry_run = dry_run
        self._familiar = False
        self._brake_announced: float | None = None
        self._cached_at: float | None = None
        self._shelves: set[Path] = set()

    def _schedule_pass(self, seconds: float | None, *, unfinished: bool = False) -> None:
        if seconds is not None:
            self.next_pass_in = max(
                0.0, seconds if self.next_pass_in is None else min(seconds, self.next_pass_in)
            )
            self.unfinished |= unfinished

    def look(self, renamed: Collection[Path] = ()) -> None:
        """Take the lease if it is free, and survey the run."""
        policy, _, problem = self.root.in_force(self.path)
        lease = self.lease
        self.next_pass_in, self.unfinished, self._familiar = None, False, False
        with self.surveyor.open() as directory:
            if reason := foreign(directory, self.root.watch):
                self.close()
                self.log.say_once("role", "warning", "skipped", reason=reason)
                return

            def look() -> Survey:
                return self.surveyor.look(
                    directory,
                    policy,
                    facts=lease.facts if lease.acting else None,
                    inherited=lease.inherited,
                    in_flight=self._queue.in_flight(self.path),
                    renamed=renamed,
                    doubt=problem,
                )

            if lease.acting and not lease.still_holds(directory):
                self.close()
            # A directory that holds nothing of ckptd's business gets no state.
            survey = None if lease.acting or state.inode(directory) else look()
            concerned = survey is None or survey.plan.decisions or survey.plan.jobs
            if concerned and not (lease.acting or self._dry_run) and lease.take(directory, policy):
                staging.clean(directory, self._queue.adopt(staging.recorded(directory), self.root.below))
                self._familiar = self.survey is None and bool(lease.facts.sightings)
                self._shelves = {self.path}
            if lease.acting and not problem:
                depth = len(self.path.parts) - len(self.root.path.parts)
                lease.record(directory, policy, depth, self.surveyor.relative)
            if lease.acting and trash.needs_recovery(directory):
                self._recover(directory)
            self.survey = survey = survey or look()
            if lease.acting:
                lease.facts = replace(survey.context.facts, braked_at=lease.facts.braked_at)
                survey.context = replace(survey.context, facts=lease.facts)
        self._schedule_pass(survey.run.settles_in, unfinished=True)
        self._schedule_pass(RETRY_AFTER if survey.run.doubt or lease.refusals else None)
        self._schedule_pass(_SECOND_TRY_AFTER if lease.refusals == 1 else None, unfinished=True)

    def _recover(self, directory: Directory) -> None:
        try:
            with locks.editing(directory):
                trash.recover(directory)
            self.log.forget("trash")
        except OSError as error:
            self._trash_failed(error)

    def _trash_failed(self, error: OSError) -> None:
        reason = f"{explained(error)}; it will be tried again"
        self.log.say_once("trash", "warning", "trash not emptied", reason=reason)
        self._schedule_pass(RETRY_AFTER)

    def act(self, stalled_after: float | None) -> list[AnyJob]:
        """Carry out the last survey's plan. Returns the jobs that it needs."""
        survey, lease = self.survey, self.lease
        if survey is None or not (lease.acting or self._dry_run or survey.run.hints):
            return []
        plan = survey.plan
        self.log.plan(survey, dry_run=self._dry_run, familiar=self._familiar)
        self._schedule_pass(None if plan.wake_at is None else plan.wake_at - time.time())
        if not lease.acting or survey.run.doubt:
            return []
        announced, stalls_at = self.log.milestones(survey, stalled_after)
        self._schedule_pass(None if stalls_at is None else stalls_at - time.time())
        self._schedule_pass(RETRY_AFTER if plan.short_of_room else None)
        retried = {job.label for job in (*plan.jobs, *survey.context.in_flight)}
        for label, failure in plan.failures.items():
            if failure.transient and label not in retried:
                self._schedule_pass(max(0.05, failure.retry_at - time.time()), unfinished=True)
        unsettled = any(each.checkpoint.state is State.CHANGING for each in plan.decisions)
        outstanding = plan.removals or unsettled or plan.jobs or survey.context.in_flight
        lease.facts = replace(
            lease.facts,
            baselines=plan.baselines,
            diverged_at=plan.diverged_at,
            failures=plan.failures,
            announced=announced,
            done_at=plan.done_at,
            braked_at=lease.facts.braked_at if outstanding else None,
        )
        with self.surveyor.open() as directory:
            # Scores, and that the run is done, are on record before anything goes because of them.
            lease.save(directory)
            self._hold(directory, survey)
            gone = self._remove(directory, survey)
            self.purge(
                [each for each in survey.context.trash if each.expires <= time.time()], "trash_for has passed"
            )
            self._tidy(directory)
        return [job for job in plan.jobs if gone.isdisjoint(each.name for each in job.reads)]

    def _hold(self, directory: Directory, survey: Survey) -> None:
        try:
            held.synchronise(directory, survey.plan)
        except FileNotFoundError:
            self._schedule_pass(0.0, unfinished=True)
        except OSError as error:
            self.log.say_once("hold", "warning", "hold failed", reason=explained(error))

    def _remove(self, directory: Directory, survey: Survey) -> set[str]:
        """Returns the names of the checkpoints that it changed."""
        braked_at = survey.context.facts.braked_at
        if survey.plan.removals and braked_at not in (None, self._brake_announced):
            self._brake_announced = braked_at
            remover.announce_brake(survey, self.log)
        gone = set()
        for decision in survey.plan.decisions:
            due = decision.remove and not decision.waits_for
            if due or (decision.slim and decision.checkpoint.optimizer_members):
                try:
                    removed = remover.remove(
                        directory, decision, remover.entry_for(survey, decision), self.log
                    )
                except OSError as error:
                    if error.errno not in NO_ROOM:
                        raise
                    if self._free_a_byte(directory, survey, decision):
                        gone.add(decision.checkpoint.name)
                    break
                if removed:
                    gone.add(decision.checkpoint.name)
                else:
                    self._schedule_pass(RETRY_AFTER)
        self._schedule_pass(0.0 if gone else None, unfinished=True)
        sightings = dict(self.lease.facts.sightings) if gone else {}
        for decision in survey.plan.removals if gone else ():
            if decision.checkpoint.name in gone:
                sightings.pop(decision.checkpoint.name, None)
        if gone:
            self.lease.facts = replace(self.lease.facts, sightings=sightings)
        return gone

    def _free_a_byte(self, directory: Directory, survey: Survey, decision: Decision) -> bool:
        """A removal found no room for its own record. Returns whether the checkpoint went instead."""
        self._schedule_pass(RETRY_AFTER)
        if entries := [each for each in trash.entries(directory) if each.frees]:
            self.purge([min(entries, key=lambda each: (each.braked, each.time))], "the disk is full")
            return False
        return remover.delete_outright(directory, decision, remover.entry_for(survey, decision), self.log)

    def purge(self, entries: Iterable[TrashEntry], why: str) -> bool:
        """Returns False if one could not be deleted. That one does not hold up the others."""
        purged = True
        for entry in entries:
            try:
                with self.surveyor.open() as directory:
                    remover.purge(directory, entry, why, self.log)
                self._schedule_pass(0.0, unfinished=True)
            except OSError as error:
                self._trash_failed(error)
                purged = False
        return purged

    def _tidy(self, directory: Directory) -> None:
        for path in list(self._shelves):
            with (
                suppress(FileNotFoundError),
                Directory.open(path, root=self.root.path if path == self.path else None) as shelf,
            ):
                if outputs.sweep_generations(shelf):
                    self._schedule_pass(outputs.GENERATION_GRACE)
                    continue
            self._shelves.remove(path)
        if self._cached_at is None or time.monotonic() - self._cached_at > _CACHE_EVERY:
            self._save_cache(directory)

    def _save_cache(self, directory: Directory) -> None:
        if self.surveyor.scanner and (cache := self.surveyor.scanner.dump_cache()) is not None:
            state.write_cache(directory, cache)
            self._cached_at = time.monotonic()

    def start(self, job: AnyJob) -> bool:
        """Returns False if it failed at once."""
        order = Order(job=job, root=str(self.root.path), threads=self._queue.threads)
        try:
            with self.surveyor.open() as directory:
                order = staging.prepare(directory, order, durable=self._queue.is_durable(job))
                order = self._queue.submit(order, self.root.below)
                if self._queue.is_durable(job):
                    staging.record(directory, order)
        except (OSError, CkptdError) as error:
            self._queue.cancel(job)
            self.finish(order, Outcome.of(error))
            return False
        self.log.say("debug", "job started", job=job.label, ticket=order.ticket)
        return True

    def progress(self, order: Order) -> float | None:
        with suppress(OSError, CkptdError, ValueError), self.surveyor.open() as directory:
            return float(directory.read(f"{order.staging}/{PROGRESS}", 100) or "")
        return None

    def finish(self, order: Order, outcome: Outcome) -> None:
        job, lease = order.job, self.lease
        facts = lease.facts
        facts = replace(
            facts,
            health=facts.health | outcome.health,
            evaluations=facts.evaluations | outcome.evaluations,
        )
        lease.facts = facts
        try:
            with self.surveyor.open() as directory:
                try:
                    if not outcome.error and lease.still_holds(directory):
                        lease.facts = results.take_in(directory, facts, order, outcome, self.log)
                        if isinstance(job, Slim):
                            self._slim(directory, order)
                finally:
                    staging.discard(directory, order)
        except (OSError, CkptdError) as error:
            outcome = outcome if outcome.error else Outcome.of(error)
        self._shelves.add(Path(order.shelf) if order.shelf else self.path)
        if not outcome.error:
            failures = {label: each for label, each in lease.facts.failures.items() if label != job.label}
            lease.facts = replace(lease.facts, failures=failures)
            return
        lease.facts = results.with_failure(lease.facts, job, outcome)
        failure = lease.facts.failures[job.label]
        self.shortfall = (
            job.bytes + (self.survey.plan.room_wanted if self.survey else 0) if outcome.no_room else 0
        )
        level: Level = "info" if failure.transient else "error"
        event = "job interrupted" if failure.transient else "job failed"
        retry = round(failure.retry_at - time.time(), 1)
        self.log.say(level, event, job=job.label, reason=outcome.error, retry_in=retry)

    def _slim(self, directory: Directory, order: Order) -> None:
        """Swap the slim copy in, if the plan still wants that now that the job no longer protects it."""
        self.look()
        original, survey, lease = order.job.inputs[0], self.survey, self.lease
        decisions = survey.plan.decisions if survey and lease.acting else ()
        decision = next(
            (each for each in decisions if each.slim and each.checkpoint.stamp == original.stamp), None
        )
        if survey is None or decision is None:
            return
        staged = f"{order.staging}/{STAGED_COPY}"
        slim = [replace(file, path=original.source) for file in directory.files(staged)]
        sighting = lease.facts.sightings[original.name]
        sighting = replace(sighting, stamps=(*sighting.stamps, stamp_of(slim)))
        # On record first, so that the new file is never taken for an overwrite.
        lease.facts = replace(lease.facts, sightings=lease.facts.sightings | {original.name: sighting})
        lease.save(directory)
        entry = replace(remover.entry_for(survey, decision), sighting=sighting)
        if not remover.remove(directory, decision, entry, self.log, (directory, staged)):
            raise CkptdError(f"{original.name} could not be replaced by its slim copy")

    def close(self) -> None:
        """Stop acting. Jobs on a cluster go on, for the next daemon to take up."""
        abandoned = self._queue.abandon(self.path)
        with suppress(OSError, CkptdError), self.surveyor.open() as directory:
            if self.lease.acting and self.lease.still_holds(directory):
                for order in abandoned:
                    staging.discard(directory, order)
                self.lease.save(directory)
                self._save_cache(directory)
        self.lease.release()
        self.survey = None
