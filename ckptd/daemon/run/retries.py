"""When a job that failed is tried again."""

from ckptd.model.jobs import AnyJob, Outcome, Upload
from ckptd.model.stored import Failure
from ckptd.system import clock

QUICK_RETRIES = 3
_MOST_REPEATS = 10
_QUICK_RETRY, _FIRST_BACKOFF, _MAX_BACKOFF, _MAX_BACKOFF_FOR_ROOM = 0.5, 5.0, 3600.0, 60.0
# Until the next try, what was saved during an outage has no copy.
_MAX_BACKOFF_FOR_UPLOADS = 120.0


def failure_of(job: AnyJob, outcome: Outcome, before: Failure | None) -> Failure:
    count = before.count + 1 if before and before.signature == job.signature else 1
    if transient := outcome.transient and count <= QUICK_RETRIES:
        delay = _QUICK_RETRY
    else:
        longest = _MAX_BACKOFF_FOR_ROOM if outcome.no_room else _MAX_BACKOFF
        longest = _MAX_BACKOFF_FOR_UPLOADS if isinstance(job, Upload) else longest
        delay = min(longest, _FIRST_BACKOFF * 2 ** min(count - 1, 20))
    retry_at = clock.now() + delay
    return Failure(
        signature=job.signature, error=outcome.error, count=count, transient=transient, retry_at=retry_at
    )


class Repeats:
    """Turns a job that keeps succeeding and is still due into a failure, so that nothing loops for ever."""

    def __init__(self) -> None:
        # By label: the last signature, how often in a row it has ended well, and when it last did.
        self._last: dict[str, tuple[str, int, float]] = {}

    def judged(self, job: AnyJob, outcome: Outcome) -> Outcome:
        # An upload's signature does not tell one from the next.
        if outcome.error or isinstance(job, Upload):
            return outcome
        now = clock.monotonic()
        self._last = {label: each for label, each in self._last.items() if now - each[2] < _MAX_BACKOFF}
        signature, count, _ = self._last.get(job.label, ("", 0, 0.0))
        count = count + 1 if signature == job.signature else 1
        self._last[job.label] = job.signature, count, now
        return (
            Outcome(error=f"it was done {count} times, and is still due")
            if count > _MOST_REPEATS
            else outcome
        )
