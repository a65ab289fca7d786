"""What the daemon does about one run's uploads beside queueing them: it cancels them, and waits for them."""

from collections.abc import Sequence

from msgspec.structs import replace

from ckptd.daemon.queue.jobs import Queue
from ckptd.daemon.run.log import RunLog
from ckptd.daemon.run.next_pass import NextPass
from ckptd.model.copies import is_url
from ckptd.model.jobs import AnyJob, Outcome, Upload
from ckptd.model.text import counted, duration_text, size_text
from ckptd.store.state import StoredFacts
from ckptd.survey.survey import Survey
from ckptd.system import clock


class Uploads:
    def __init__(self, facts: StoredFacts, queue: Queue, log: RunLog, next_pass: NextPass) -> None:
        self._facts, self._queue, self._log, self._next_pass = facts, queue, log, next_pass
        self._since = clock.monotonic()
        self._is_refused = False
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

    def within_timeout(self, survey: Survey, jobs: Sequence[AnyJob]) -> list[AnyJob]:
        """For `--once`: the jobs that may still start. It waits out an outage until `mirror.timeout`."""
        mirror, plan = survey.policy.mirror, survey.plan.mirror
        self.is_awaited = self.fell_short = False
        if mirror is None or plan is None:
            return list(jobs)
        self.fell_short = bool(plan.waiting or plan.lacking)
        running = self._running(survey)
        others: list[AnyJob] = [job for job in jobs if not isinstance(job, Upload)]
        left = self._since + mirror.timeout - clock.monotonic()
        if left > 0 and not self._is_refused:
            self.is_awaited = bool(plan.waiting and plan.error)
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
