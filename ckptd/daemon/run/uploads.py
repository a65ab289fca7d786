"""What the daemon does about one run's uploads beside queueing them: it cancels them, and waits for them."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ckptd.daemon.queue.jobs import Queue
from ckptd.daemon.run.lease import RunLease
from ckptd.daemon.run.log import RunLog
from ckptd.daemon.run.next_pass import NextPass
from ckptd.model.copies import is_url
from ckptd.model.jobs import AnyJob, Outcome, Upload, Verify
from ckptd.model.run import State
from ckptd.model.text import counted, duration_text, listed, size_text
from ckptd.store import staging
from ckptd.survey.survey import Survey
from ckptd.survey.surveyor import Surveyor
from ckptd.system import clock

# How often `--once` looks at what the acting daemon has uploaded.
_STANDBY_LOOKS_EVERY = 0.25


class Drain(NamedTuple):
    """A job is ending, so its checkpoints are uploaded before all other work."""

    # The other work is left for the next daemon.
    only_uploads: bool = True
    # Nothing writes to the runs any more, so no save needs time to settle.
    is_at_rest: bool = False
    # False while other ranks go on, and may yet write the rest of a save.
    is_last: bool = True


def _serves_uploads(job: AnyJob) -> bool:
    return job.lane in (Verify.lane, Upload.lane)


class Uploads:
    def __init__(
        self, surveyor: Surveyor, lease: RunLease, queue: Queue, log: RunLog, next_pass: NextPass
    ) -> None:
        self._surveyor, self._facts, self._lease = surveyor, surveyor.facts, lease
        self._queue, self._log, self._next_pass = queue, log, next_pass
        # The identity of the last checkpoint for which another upload was cancelled.
        self._put_first = ""
        self._since = clock.monotonic()
        self._is_refused = self._was_waiting = False
        # For `--once`: whether it still waits for the mirror, and whether it has given up on it.
        self.is_awaited = self.fell_short = False

    def distrust(self) -> None:
        """What an earlier daemon saw in a store may no longer be there, so it is looked for again."""
        archived = {key: where for key, where in self._facts.current.archived.items() if not is_url(where)}
        self._facts.update(archived=archived)
        self._look_again()

    def _look_again(self) -> None:
        if state := self._facts.current.mirror:
            self._facts.update(mirror=replace(state, is_current=False))

    def _running(self, survey: Survey) -> list[Upload]:
        return [job for job in self._queue.in_flight(survey.run.path) if isinstance(job, Upload)]

    def _cancel(self, job: Upload) -> None:
        self._queue.cancel(job)
        self._look_again()

    def make_way(self, survey: Survey) -> None:
        """Stop the upload of what must go for the trainer's sake. An open file would keep its room."""
        going = {each.checkpoint.name for each in survey.plan.removals if not each.waits_for}
        for job in self._running(survey):
            if survey.plan.mirror is None or not going.isdisjoint(each.name for each in job.inputs):
                self._cancel(job)
                self._next_pass.within(0.0, unfinished=True)

    def ended(self, job: AnyJob, outcome: Outcome) -> None:
        if isinstance(job, Upload):
            self._is_refused = outcome.is_refused
            if outcome.error and outcome.mirror:
                self._facts.update(mirror=outcome.mirror)

    def begin_waiting(self) -> None:
        """`mirror.timeout` counts from now. Failed jobs are tried again at once, and the logs go up too."""
        self._since, self._is_refused = clock.monotonic(), False
        self._facts.update(failures={})
        self._look_again()

    def give_up_on_changing(self, survey: Survey) -> None:
        """For `--once`, which waits only so long for a trainer that is still saving."""
        saves = (*survey.run.checkpoints, *survey.run.unnumbered) if survey.plan.mirror else ()
        if changing := [each.name for each in saves if each.state is State.CHANGING]:
            self.fell_short = True
            reason = f"{listed(changing)} has no copy, since it is still changing"
            self._log.say_once("mirror", "error", "mirror is behind", reason=reason)

    def first(self, survey: Survey, jobs: Sequence[AnyJob], drain: Drain) -> list[AnyJob]:
        """The jobs that may start during a drain. Those that run and are in its way are cancelled."""
        waiting = survey.plan.mirror.waiting if survey.plan.mirror else []
        saves = [each for each in waiting if each.kind != "average"]
        in_flight = self._queue.in_flight(survey.run.path)
        newest = max(saves, key=lambda each: each.time, default=None)
        # Until it is verified, the plan would only choose the same upload again.
        is_verified = not any(isinstance(job, Verify) for job in (*jobs, *in_flight))
        if newest and is_verified and newest.identity != self._put_first:
            self._put_first = newest.identity
            for job in self._running(survey):
                if (job.uploads or job.averages) and all(each.time < newest.time for each in job.uploads):
                    self._cancel(job)
                    self._next_pass.within(0.0, unfinished=True)
        for order in [each.order for each in self._queue.running()] if drain.only_uploads else ():
            if order.job in in_flight and not _serves_uploads(order.job):
                self._queue.cancel(order.job)
                with self._surveyor.open() as directory:
                    for each in order.with_along:
                        staging.discard(directory, each)
        urgent = [job for job in jobs if _serves_uploads(job)]
        is_busy = bool(saves) and (bool(urgent) or any(map(_serves_uploads, in_flight)))
        return urgent if drain.only_uploads or is_busy else list(jobs)

    def within_timeout(self, survey: Survey, jobs: Sequence[AnyJob], drain: Drain | None) -> list[AnyJob]:
        """For `--once`: the jobs that may still start. It waits out an outage until `mirror.timeout`.

        Beside another daemon it waits for that one's uploads.
        """
        mirror, plan = survey.policy.mirror, survey.plan.mirror
        self.is_awaited = self.fell_short = False
        if mirror is None or plan is None:
            return list(jobs)
        self.fell_short = bool(plan.waiting or (plan.lacking and (drain is None or drain.is_last)))
        running = self._running(survey)
        others: list[AnyJob] = [job for job in jobs if not isinstance(job, Upload)]
        if drain and not drain.only_uploads and not self._was_waiting:
            # The time that averages take to be made is not the mirror's.
            self._since = clock.monotonic()
        self._was_waiting = bool(plan.waiting or running or plan.error)
        left = self._since + mirror.timeout - clock.monotonic()
        if left > 0 and not (self._is_refused or self._lease.conflict):
            self.is_awaited = bool(plan.waiting and (plan.error or self._lease.standing_by))
            if self.is_awaited and self._lease.standing_by:
                self._next_pass.within(_STANDBY_LOOKS_EVERY)
            if running or plan.waiting or len(others) < len(jobs):
                self._next_pass.within(left)
            return list(jobs)
        for job in running:
            self._cancel(job)
        if waiting := plan.waiting:
            size = size_text(sum(each.size for each in waiting))
            cause = plan.error or f"mirror.timeout of {duration_text(mirror.timeout)} has passed"
            reason = f"{counted(len(waiting), 'upload')} ({size}) to {plan.location} left: {cause}"
            self._log.say_once("mirror", "error", "mirror is behind", reason=reason)
        return others
