"""Surveys one run, and acts on its plan. All of it happens on the thread of the run's watch."""

import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ckptd.config.policy import Policy
from ckptd.config.roots import Root
from ckptd.daemon.events import Events
from ckptd.daemon.lease import RunLease
from ckptd.daemon.queue import Queue
from ckptd.daemon.retries import failure_of
from ckptd.daemon.roles import Role
from ckptd.daemon.run_log import RunLog
from ckptd.discovery import References
from ckptd.jobs.registry import KINDS
from ckptd.model.context import FailedWrite
from ckptd.model.errors import NO_ROOM, CkptdError, explained
from ckptd.model.jobs import AnyJob, Order, Outcome
from ckptd.model.layout import AVERAGED
from ckptd.model.plan import Decision, Plan
from ckptd.model.run import State
from ckptd.model.stored import Obstacle, TrashEntry
from ckptd.policy.averages import output_directory
from ckptd.store import (
    access,
    held,
    homes,
    locks,
    pin_copies,
    publishing,
    removal,
    staging,
    state,
    trash,
    upgrade,
)
from ckptd.store.directory import Directory, unless_full
from ckptd.store.run_directory import RunDirectory
from ckptd.survey.succession import Succession
from ckptd.survey.survey import Survey
from ckptd.survey.surveyor import Surveyor, foreign, wants_home_beside
from ckptd.system.room import room_of

# A standby tries the lease this often. Whatever had to wait is tried again this often too.
RETRY_AFTER = 5.0
_SECOND_TRY_AFTER = 0.1
_CACHE_EVERY = 60.0
_MAX_HOME_CHANGES = 4


class RunController:
    def __init__(
        self,
        path: Path,
        root: Root,
        remote: bool,
        references: References,
        queue: Queue,
        events: Events,
        dry_run: bool,
    ) -> None:
        self.path = path
        self.root = root
        self.log = RunLog(events, path)
        self.say = self.log.say
        self.lease = RunLease(self.log)
        self.surveyor = Surveyor(
            path, root.path, root.label / path.relative_to(root.path), remote, lambda _: references
        )
        self.facts = self.surveyor.facts
        self.survey: Survey | None = None
        # Seconds until it wants another pass whatever the disk does, and whether `--once` waits for that.
        self.next_pass_in: float | None = None
        self.unfinished = False
        self._queue = queue
        self._dry_run = dry_run
        # An earlier daemon has logged why each of the checkpoints stays.
        self._explained_before = False
        self._failed_write: FailedWrite | None = None
        self._first_pass_announced_at: float | None = None
        self._cached_at: float | None = None
        self._restricted_for: set[str] = set()

    def _schedule_pass(self, after: float | None, *, unfinished: bool = False) -> None:
        if after is not None:
            self.next_pass_in = max(
                0.0, after if self.next_pass_in is None else min(after, self.next_pass_in)
            )
            self.unfinished |= unfinished

    def look(self, finder: homes.HomeFinder, renamed: Collection[Path] = ()) -> None:
        """Take the lease if it is free, and survey the run. A run that has no home yet is given one."""
        self.next_pass_in, self.unfinished, self._explained_before = None, False, False
        # Making or moving a home changes what there is to survey, and may bring another `ckptd.toml`.
        for _ in range(_MAX_HOME_CHANGES):
            if self._look(finder, renamed):
                break
            self.root.forget()
        else:
            raise CkptdError(f"the home of {self.path} keeps changing")
        self._failed_write = None
        if self.survey:
            self._schedule_pass(self.survey.run.settles_in, unfinished=True)
            self._schedule_pass(self.lease.renew_within)
            self._schedule_pass(RETRY_AFTER if self.survey.run.doubt or self.lease.refusals else None)
            self._schedule_pass(_SECOND_TRY_AFTER if self.lease.refusals == 1 else None, unfinished=True)

    def _look(self, finder: homes.HomeFinder, renamed: Collection[Path]) -> bool:
        """Returns False if it has made or moved the home instead."""
        policy, _, problem = self.root.in_force(self.path)
        lease, surveyor = self.lease, self.surveyor
        surveyor.find_home(policy, finder, renamed)
        with surveyor.open() as directory:
            if reason := foreign(directory, self.root.watch):
                self.close()
                self.log.say_once("role", "warning", "skipped", reason=reason)
                return True
            if lease.acting and not (
                lease.still_holds(directory) and (surveyor.has_home or lease.is_nominal)
            ):
                self._stop_acting()
            if not (lease.acting or self._dry_run):
                if not surveyor.has_home and surveyor.holds_saves and not problem:
                    if homes.existing_home(self.path):
                        # Another run's home has the name, and is about to get a new one.
                        finder.forget()
                    surveyor.home = homes.make(self.path, surveyor.home, self.root.path)
                    if homes.existing_home(self.path):
                        return False
                # On a disk too full for a home, the daemon acts all the same, in order to free room.
                if (surveyor.has_home or (surveyor.holds_saves and not problem)) and lease.take(
                    directory, policy, self.root
                ):
                    self._begin_acting(directory, policy)
            if lease.acting and trash.needs_recovery(directory):
                self._recover(directory)
            # Under a broken `ckptd.toml` the policy is only a stand-in, which must not count as a change.
            stricter, owed_archive = (
                Succession()
                if problem
                else lease.succession(directory, policy, self.root, dry_run=self._dry_run)
            )
            self.survey = survey = surveyor.look(
                directory,
                policy,
                stricter=stricter and lease.acting,
                owed_archive=owed_archive,
                in_flight=self._queue.in_flight(self.path),
                renamed=renamed,
                failed_write=self._failed_write,
                doubt=problem or (surveyor.why_no_home() if self._dry_run else ""),
            )
            if not lease.acting or survey.run.doubt:
                return True
            self._restrict(directory, survey)
            if self._upgraded(directory, survey):
                return False
            # The facts first, or a crash would lose that a stricter policy has begun a first pass.
            if stricter and self.facts.has_stored_sightings:
                self.facts.save(directory)
            lease.record(directory, policy, self.root, owed_archive)
        return True

    def _restrict(self, directory: RunDirectory, survey: Survey) -> None:
        """Before anything is stored, close the state to those who cannot read where it comes from."""
        run = survey.run
        complete = [each for each in (*run.checkpoints, *run.loose) if each.state is State.COMPLETE]
        # A change of mode is looked for only in the newest, which saves a look at every file in each pass.
        newest = {series.checkpoints[-1].stamp for series in run.series if series.checkpoints}
        new = [each for each in complete if each.stamp not in self._restricted_for or each.stamp in newest]
        files = (run.locate(file.path) for each in new for file in each.files)
        manifests = (Path(f"{output}.json") for output in survey.context.outputs)
        access.restrict(directory, (*run.log_files, *files), manifests)
        self._restricted_for = {each.stamp for each in complete}

    def _upgraded(self, directory: RunDirectory, survey: Survey) -> bool:
        """Returns whether it has brought the first release's state into today's layout."""
        with unless_full():
            if not upgrade.is_due(directory):
                homes.record(directory)
                return False
            if self._queue.in_flight(self.path):
                # A job that an earlier daemon left on the cluster writes to the old paths.
                return False
            names = {AVERAGED, *survey.policy.output_dirs, *self.lease.recorded.output_dirs}
            problem = upgrade.upgrade(
                directory,
                {output_directory(Path(), self.surveyor.relative, name) for name in names},
                beside=wants_home_beside(survey.run, survey.policy),
                oldest=min((each.time for each in survey.run.checkpoints), default=None),
            )
            if problem:
                self.say("warning", "home stays inside", reason=f"it cannot move beside the run: {problem}")
        if (home := homes.existing_home(self.path)) not in (None, directory.home_path):
            self.say("info", "home moved", home=str(home))
            return True
        return not upgrade.is_due(directory)

    def _begin_acting(self, directory: RunDirectory, policy: Policy) -> None:
        """Take over what earlier daemons left."""
        try:
            self.facts.load(directory)
            self.facts.owned = True
            with unless_full(), locks.editing(directory):
                state.sweep(directory)
                pin_copies.sweep(directory)
            staging.clean(directory, self._queue.adopt(staging.recorded(directory), self.root.below))
            for name in policy.output_dirs:
                path = output_directory(directory.home_path, self.surveyor.relative, name)
                with suppress(FileNotFoundError, CkptdError), directory.output_directory(path) as place:
                    publishing.recover(place)
        except BaseException:
            self._release()
            raise
        # A new daemon may have the extra, or the fix, that the last one lacked.
        health = {stamp: each for stamp, each in self.facts.current.health.items() if not each.unread}
        self.facts.update(health=health, failures={})
        self._explained_before = bool(self.facts.current.sightings) and self.survey is None

    @property
    def role(self) -> Role | None:
        """None for a directory that holds no checkpoint. Safe to read from another thread."""
        survey, lease = self.survey, self.lease
        if survey is None or survey.run.doubt:
            return Role("skipped")
        if not (count := len(survey.plan.decisions)):
            return None
        if lease.standing_by:
            return Role("conflict" if lease.conflict else "standing by", count, lease.conflict)
        return Role("undecided" if lease.refusals else "acting", count)

    def measure_room(self) -> None:
        with suppress(OSError, CkptdError), self.surveyor.open() as directory:
            if self.survey:
                self.survey.room, self.survey.taken_at = (
                    room_of(directory.fd, directory.owner),
                    time.monotonic(),
                )

    def current_plan(self) -> Plan | None:
        self.look(homes.HomeFinder())
        return self.survey.plan if self.survey and self.lease.acting else None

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
        survey = self.survey
        if survey is None or not (self.lease.acting or self._dry_run or survey.run.hints or survey.run.doubt):
            return []
        plan = survey.plan
        self.log.plan(survey, dry_run=self._dry_run, explained_before=self._explained_before)
        self._schedule_pass(None if plan.wake_at is None else plan.wake_at - time.time())
        if not self.lease.acting or survey.run.doubt:
            return []
        announced, stalls_at = self.log.milestones(survey, stalled_after)
        self._schedule_pass(None if stalls_at is None else stalls_at - time.time())
        self._schedule_pass(RETRY_AFTER if plan.short_of_room and plan.live else None)
        retried = {job.label for job in (*plan.jobs, *survey.context.in_flight)}
        for label, failure in plan.failures.items():
            if failure.transient and label not in retried:
                self._schedule_pass(max(0.05, failure.retry_at - time.time()), unfinished=True)
        going = {each.checkpoint.name for each in plan.decisions if each.remove or each.slim}
        unsettled = any(each.checkpoint.state is State.CHANGING for each in plan.decisions)
        outstanding = plan.removals or unsettled or plan.jobs or survey.context.in_flight
        self.facts.update(
            baselines=plan.baselines,
            diverged_at=plan.diverged_at,
            failures=plan.failures,
            obstacles={name: each for name, each in self.facts.current.obstacles.items() if name in going},
            announced=announced,
            done_at=plan.done_at,
            first_pass_at=self.facts.current.first_pass_at if outstanding else None,
        )
        with self.surveyor.open() as directory:
            # Scores, and that the run is done, are on record before anything goes because of them.
            self.facts.save(directory)
            self._hold(directory, plan)
            self._purge(directory, plan)
            gone = self._remove_all(directory, survey)
            if self._cached_at is None or time.monotonic() - self._cached_at > _CACHE_EVERY:
                self._save_cache(directory)
        return [job for job in plan.jobs if gone.isdisjoint(each.name for each in job.reads)]

    def _hold(self, directory: Directory, plan: Plan) -> None:
        try:
            held.synchronise(directory, plan)
        except FileNotFoundError:
            self._schedule_pass(0.0, unfinished=True)
        except OSError as error:
            self.log.say_once("hold", "warning", "hold failed", reason=explained(error))

    def _purge(self, directory: Directory, plan: Plan) -> None:
        """An entry that cannot be deleted does not hold up the others."""
        for each in plan.purges:
            try:
                with locks.editing(directory):
                    purged = trash.purge(directory, each.entry, each.reason)
            except OSError as error:
                self._trash_failed(error)
                continue
            self._schedule_pass(0.0, unfinished=True)
            if purged:
                path = str(plan.run.locate(each.entry.path))
                self.say("info", "purge", checkpoint=path, reason=each.reason, bytes=each.entry.frees)

    def _remove_all(self, directory: Directory, survey: Survey) -> set[str]:
        """Returns the names of the checkpoints that it changed."""
        plan, first_pass_at = survey.plan, survey.context.facts.first_pass_at
        if any(each.remove or each.slim for each in plan.decisions) and self.surveyor.has_new_references():
            self._schedule_pass(0.0, unfinished=True)
            return set()
        if first_pass_at != self._first_pass_announced_at and any(each.first_pass for each in plan.removals):
            self._first_pass_announced_at = first_pass_at
            self.log.first_pass(plan)
        gone = set()
        for decision in plan.decisions:
            if (decision.remove and not decision.waits_for) or (
                decision.slim and decision.checkpoint.optimizer_members
            ):
                try:
                    if self.remove(directory, decision, removal.entry_for(decision, self.facts.current)):
                        gone.add(decision.checkpoint.name)
                except OSError as error:
                    if error.errno not in NO_ROOM:
                        raise
                    # The next plan knows of it, and makes room.
                    self._failed_write = FailedWrite()
                    repeated = survey.context.failed_write is not None
                    self._schedule_pass(RETRY_AFTER if repeated else 0.0, unfinished=not repeated)
                    break
        if gone:
            self._schedule_pass(0.0, unfinished=True)
            removed = gone & {each.checkpoint.name for each in plan.removals}
            sightings = self.facts.current.sightings
            self.facts.update(
                sightings={name: each for name, each in sightings.items() if name not in removed}
            )
        return gone

    def remove(self, run: Directory, decision: Decision, entry: TrashEntry, replacement: str = "") -> bool:
        """Returns False if a last look shows that it must wait."""
        topic = f"obstacle {entry.name}"
        # A pass that a hung mount has held up may have outlasted the lease.
        if not self.lease.still_holds(run):
            self._schedule_pass(0.0, unfinished=True)
            return False
        if obstacle := removal.remove(run, decision, entry, replacement):
            self.log.say_once(
                topic, "info", "removal waits", **self.log.about(decision.checkpoint), reason=obstacle
            )
            self._schedule_pass(RETRY_AFTER)
            obstacles = self.facts.current.obstacles
            since = obstacles[entry.name].since if entry.name in obstacles else time.time()
            self.facts.update(obstacles=obstacles | {entry.name: Obstacle(obstacle, since)})
            return False
        self.log.forget(topic)
        self.log.removed(decision, entry)
        if decision.slim and self.survey:
            removal.mark_newest(run, max(self.survey.run.checkpoints, key=lambda each: each.time))
        return True

    def _save_cache(self, directory: Directory) -> None:
        if self.surveyor.scanner and (cache := self.surveyor.scanner.dump_cache()) is not None:
            state.write_cache(directory, cache)
            self._cached_at = time.monotonic()

    def start(self, job: AnyJob) -> bool:
        """Returns False if it failed at once."""
        order = Order(job=job, root=str(self.root.path), threads=self._queue.threads)
        durable = self._queue.is_durable(job)
        try:
            with self.surveyor.open() as directory:
                if durable or KINDS[type(job)].stages:
                    order = staging.prepare(directory, order)
                order = self._queue.submit(order, self.root.below)
                if durable:
                    staging.record(directory, order)
        except (OSError, CkptdError) as error:
            self._queue.cancel(job)
            self.finish(order, Outcome.of(error))
            return False
        if self.survey:
            self.survey.started(job)
        self.say("debug", "job started", job=job.label, ticket=order.ticket)
        return True

    def progress(self, order: Order) -> float | None:
        with suppress(OSError, CkptdError, ValueError), self.surveyor.open() as directory:
            return float(directory.read(f"{order.staging}/{staging.PROGRESS}", 100) or "")
        return None

    def finish(self, order: Order, outcome: Outcome) -> None:
        job, known = order.job, self.facts.current
        self.facts.update(
            health=known.health | outcome.health, evaluations=known.evaluations | outcome.evaluations
        )
        try:
            with self.surveyor.open() as directory:
                try:
                    if (outcome.used or not outcome.error) and self.lease.still_holds(directory):
                        KINDS[type(job)].commit(self, directory, order, job, outcome)
                finally:
                    staging.discard(directory, order)
        except (OSError, CkptdError) as error:
            outcome = outcome if outcome.error else Outcome.of(error)
        failures = dict(self.facts.current.failures)
        before = failures.pop(job.label, None)
        if outcome.error:
            failure = failures[job.label] = failure_of(job, outcome, before)
            self._failed_write = FailedWrite(job) if outcome.no_room else None
            self.say(
                "info" if failure.transient else "error",
                "job interrupted" if failure.transient else "job failed",
                job=job.label,
                reason=outcome.error,
                retry_in=round(failure.retry_at - time.time(), 1),
            )
        self.facts.update(failures=failures)

    def close(self) -> None:
        with suppress(OSError, CkptdError), self.surveyor.open() as directory:
            if self.lease.acting and self.lease.still_holds(directory):
                for order in self._queue.abandon(self.path):
                    staging.discard(directory, order)
                self.facts.save(directory)
                self._save_cache(directory)
        self._stop_acting()

    def _stop_acting(self) -> None:
        """Jobs on a cluster go on, for the next daemon to take up."""
        self._queue.abandon(self.path)
        self._release()
        self.survey = None

    def _release(self) -> None:
        self.facts.owned = False
        self._restricted_for = set()
        self.lease.release()
