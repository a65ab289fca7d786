"""The passes over one root's runs: survey those that are due, share out the room, act, and run jobs."""

import time
from bisect import bisect_left, insort
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ckptd.config.roots import Root
from ckptd.daemon.events import Events
from ckptd.daemon.keeper import RETRY_AFTER, Keeper
from ckptd.daemon.queue import Queue
from ckptd.daemon.schedule import BEHIND_EVENTS, Schedule, jittered, poll_interval
from ckptd.daemon.survey import Survey, has_room, limits_of, pressures_of
from ckptd.model.errors import CkptdError, explained
from ckptd.model.facts import Pressure
from ckptd.model.jobs import AnyJob
from ckptd.policy.limits import Limit
from ckptd.policy.space import trash_to_empty

# `--once` waits this many times for a run to settle, and then leaves it to the trainer that is still saving.
_MAX_WAITS = 12
# A job may wait on a cluster for hours, and each look at its progress reaches the file server.
_POLL_PROGRESS_EVERY = 5.0


@dataclass
class Shared:
    """What all the watches of one daemon have in common."""

    queue: Queue
    events: Events
    dry_run: bool
    once: bool
    poll: bool
    stalled_after: float | None = None


class Reconciler:
    def __init__(self, root: Root, shared: Shared, beat: Callable[[], bool]) -> None:
        """`beat` is called between runs. It returns False once the daemon is stopping."""
        self.root = root
        self.keepers: dict[Path, Keeper] = {}
        self.schedule = Schedule()
        self.polling = False
        # By run: paths that a rename put in place since its last pass.
        self.renamed: dict[Path, set[Path]] = {}
        # The runs whose last pass failed, and those that `--once` still waits for.
        self.broken: set[Path] = set()
        self.unfinished: set[Path] = set()
        # The keepers' paths in order, so that those below a directory are side by side.
        self._paths: list[Path] = []
        self._shared = shared
        self._beat = beat
        self._progress_at = 0.0
        self._waits: dict[Path, int] = {}
        self._changed_at: dict[Path, float] = {}
        # By directory: the runs that look for logs there.
        self._readers: dict[Path, set[Path]] = {}

    def add(self, path: Path, remote: bool) -> None:
        if path not in self.keepers:
            shared = self._shared
            self.keepers[path] = Keeper(path, self.root, remote, shared.queue, shared.events, shared.dry_run)
            insort(self._paths, path)
            self.schedule.after(path, 0)

    def drop(self, path: Path) -> None:
        survey = self.keepers[path].survey
        del self._paths[bisect_left(self._paths, path)]
        self.keepers.pop(path).close()
        self.schedule.forget(path)
        self.broken.discard(path)
        self.unfinished.discard(path)
        for table in (self.renamed, self._waits, self._changed_at):
            table.pop(path, None)
        for directory in survey.run.log_directories if survey else ():
            self._readers.get(directory, set()).discard(path)
            if not self._readers.get(directory):
                self._readers.pop(directory, None)

    def below(self, top: Path) -> list[Path]:
        """The runs at or under a directory."""
        start = end = bisect_left(self._paths, top)
        while end < len(self._paths) and self._paths[end].is_relative_to(top):
            end += 1
        return self._paths[start:end]

    def readers_of(self, directory: Path) -> set[Path]:
        """The runs whose scores a change in this directory may bring, a new directory of logs included."""
        return self._readers.get(directory, set()) | self._readers.get(directory.parent, set())

    def surveys(self) -> list[Survey]:
        """Safe to call from another thread."""
        return [survey for keeper in list(self.keepers.values()) if (survey := keeper.survey)]

    def standing_by(self) -> set[Path]:
        """The runs that another daemon acts on. Safe to call from another thread."""
        return {keeper.path for keeper in list(self.keepers.values()) if keeper.tenure.standing_by}

    @property
    def failed(self) -> bool:
        failures = (keeper.tenure.findings.failures for keeper in self.keepers.values())
        return bool(self.broken) or any(not each.transient for table in failures for each in table.values())

    @contextmanager
    def _isolated(self, keeper: Keeper) -> Iterator[None]:
        """One bad run never stops the others. What could not be read is unknown, so nothing is done."""
        try:
            yield
        except Exception as error:
            self._shared.queue.offer(keeper.path, self.root.below, ())
            if isinstance(error, FileNotFoundError) and not keeper.path.exists():
                self.drop(keeper.path)
                return
            self.broken.add(keeper.path)
            self.unfinished.discard(keeper.path)
            self.schedule.after(keeper.path, RETRY_AFTER)
            keeper.announcer.say_once("pass", "error", "pass failed", reason=explained(error))
            if not isinstance(error, OSError | CkptdError):
                self._shared.events.trace(error)

    def reconcile(self) -> None:
        queue = self._shared.queue
        for order, outcome in queue.collect(self.root.below):
            keeper = self.keepers[Path(order.job.run)]
            self.schedule.after(keeper.path, 0)
            with self._isolated(keeper):
                keeper.finish(order, outcome)
        if looked := self._look(self.schedule.take_due()):
            self._act(looked)
        # A run that is due has changed since its jobs were planned.
        while job := queue.take(self.root.below, lambda run: self.schedule.is_due(Path(run))):
            self._start(job)
        if time.monotonic() < self._progress_at:
            return
        self._progress_at = time.monotonic() + (_POLL_PROGRESS_EVERY if self.polling else 0)
        for running in queue.running(self.root.below):
            if running.order.staging:
                running.progress = self.keepers[Path(running.order.job.run)].progress(running.order)

    def _start(self, job: AnyJob) -> None:
        keeper = self.keepers[Path(job.run)]
        with self._isolated(keeper):
            if not keeper.start(job):
                self.schedule.after(keeper.path, 0)

    def _look(self, due: Sequence[Path]) -> dict[Keeper, float]:
        """Returns the keepers that could look, and how long each took."""
        looked = {}
        for path in due:
            if not self._beat():
                return {}
            if keeper := self.keepers.get(path):
                started, before = time.monotonic(), keeper.survey
                with self._isolated(keeper):
                    keeper.look(self.renamed.pop(path, ()))
                    looked[keeper] = time.monotonic() - started
                    for directory in keeper.survey.run.log_directories if keeper.survey else ():
                        self._readers.setdefault(directory, set()).add(path)
                    if (
                        self.polling
                        and keeper.survey
                        and (not before or before.run.series != keeper.survey.run.series)
                    ):
                        newest = max(
                            (each.time for each in keeper.survey.run.checkpoints), default=time.time()
                        )
                        # The server's clock is trusted only for a first guess.
                        self._changed_at[path] = started - (0 if before else max(0, time.time() - newest))
        return looked

    def _act(self, looked: dict[Keeper, float]) -> None:
        surveys = [keeper.survey for keeper in looked if keeper.survey]
        # Only when room is short do the other runs matter, and there may be thousands.
        limits = []
        if not has_room(self.root.watch, surveys, self.surveys):
            surveys = self.surveys()
            limits = limits_of(self.root.watch, surveys)
        pressures = pressures_of(limits, surveys)
        for path, pressure in pressures.items():
            keeper = self.keepers[path]
            if (
                keeper not in looked
                and keeper.survey
                and keeper.survey.facts.pressure.evict != pressure.evict
            ):
                self.schedule.after(path, 0)
        for keeper in looked:
            if keeper.survey:
                keeper.survey.press(pressures.get(keeper.path, Pressure()))
        self._make_room(list(looked), limits)
        for keeper, took in looked.items():
            if not self._beat():
                return
            with self._isolated(keeper):
                started = time.monotonic()
                self._shared.queue.offer(keeper.path, self.root.below, keeper.act(self._shared.stalled_after))
                self.broken.discard(keeper.path)
                keeper.announcer.forget("pass")
                self.schedule.passed(keeper.path, took + time.monotonic() - started)
                self._reschedule(keeper)

    def _reschedule(self, keeper: Keeper) -> None:
        path = keeper.path
        self.unfinished.discard(path)
        if keeper.again_in is not None:
            self.schedule.after(path, keeper.again_in)
            if keeper.unfinished and self._shared.once:
                self._waits[path] = self._waits.get(path, 0) + bool(keeper.again_in)
                if self._waits[path] <= _MAX_WAITS:
                    self.unfinished.add(path)
        quiet_for = time.monotonic() - self._changed_at.get(path, time.monotonic())
        self.schedule.after(path, jittered(poll_interval(quiet_for) if self.polling else BEHIND_EVENTS))

    def _make_room(self, looked: Sequence[Keeper], limits: Sequence[Limit]) -> None:
        """Empty trash early, so that the next saves and the jobs fit."""
        acting = {
            keeper.path: (keeper, keeper.survey)
            for keeper in looked
            if keeper.survey and keeper.tenure.acting
        }
        emptied: set[str] = set()

        def empty(runs: Sequence[Path], needed: int) -> None:
            entries = []
            for keeper in map(self.keepers.__getitem__, runs):
                if keeper.survey and keeper.tenure.acting and not keeper.survey.run.doubt:
                    needed -= sum(each.frees for each in keeper.survey.facts.trash if each.id in emptied)
                    entries += [
                        (keeper, each) for each in keeper.survey.facts.trash if each.id not in emptied
                    ]
            for keeper, entry in trash_to_empty(entries, needed):
                emptied.add(entry.id)
                with self._isolated(keeper):
                    if keeper.purge([entry], "room is short"):
                        self.schedule.after(keeper.path, 0)

        for path, (keeper, survey) in acting.items():
            budget = survey.keep.budget
            over = survey.plan.used + survey.plan.room_wanted - budget if budget else 0
            if (needed := max(over, keeper.shortfall)) > 0:
                empty([path], needed)
            keeper.shortfall = 0
        for limit in limits:
            runs = [plan.run.path for plan in limit.plans]
            wanted = max((acting[path][1].plan.room_wanted for path in runs if path in acting), default=None)
            if wanted is not None and wanted > limit.room:
                empty(runs, wanted - limit.room)
