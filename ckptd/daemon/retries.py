"""When a job that failed is tried again."""

from ckptd.model.jobs import AnyJob, Outcome, Upload
from ckptd.model.stored import Failure
from ckptd.system import clock

QUICK_RETRIES = 3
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
