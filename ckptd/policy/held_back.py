"""Notices when something has kept checkpoints from going for long."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

from ckptd.model.plan import Decision, Note
from ckptd.model.text import counted
from ckptd.policy.jobs import Admission
from ckptd.policy.retention.trash import is_swept
from ckptd.policy.situation import Situation

LONG = 3600.0
# The kinds of reason that are meant to pass.
_WAITING = {"unscored", "not folded", "suspended"}


def delays(
    situation: Situation, decisions: Sequence[Decision], jobs: Admission
) -> Iterator[tuple[str, float]]:
    """For each checkpoint that waits to go: what it waits for, and from when on that counts as long."""
    context, keep = situation.context, situation.keep
    # While workers are getting on with it, the wait is no stall.
    is_failing = any(not each.transient for each in jobs.failures.values())
    is_busy = bool(jobs.jobs or context.in_flight) and not (is_failing or jobs.missing)
    for each, following in pairwise(decisions):
        if obstacle := context.facts.obstacles.get(each.checkpoint.name):
            yield obstacle.reason, obstacle.since + LONG
        if is_busy or each.series != following.series:
            continue
        # The verification that a sweep waits for may be another run's, which reports its own failures.
        if is_swept(each) and each.waits_for == "verified":
            continue
        # It could have gone once the next save was there.
        since = following.checkpoint.time
        if each.waits_for:
            yield f"not yet {each.waits_for}", since + LONG
        elif not each.remove and all(reason.kind in _WAITING for reason in each.why):
            reason = each.why[0]
            yield (
                situation.run.doubt or str(reason),
                since + LONG + keep.unscored_for * (reason.kind == "unscored"),
            )


def notes(situation: Situation, waits: Sequence[tuple[str, float]]) -> Iterator[Note]:
    for cause, count in Counter(cause for cause, long_at in waits if long_at <= situation.now).items():
        text = f"the removal of {counted(count, 'checkpoint')} has long been held back: {cause}"
        yield Note(text, "held back", topic=cause)
