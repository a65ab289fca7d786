"""The rules of `[watch.keep]`. A rule only keeps: it names checkpoints, each with a reason."""

from collections.abc import Callable, Iterator
from itertools import groupby

from ckptd.config.policy import Keep
from ckptd.model.plan import Reason
from ckptd.model.run import Checkpoint
from ckptd.model.text import duration_text
from ckptd.policy.health import CheckedSeries, ranked

Kept = Iterator[tuple[Checkpoint, Reason]]
# The last argument is the time of the run's newest checkpoint, so that an idle run never expires.
Rule = Callable[[CheckedSeries, Keep, float], Kept]

# The first part of a reason's worth. Under `evict`, the lowest goes first.
UNRULED, RECENT, LAST, MILESTONE, BEST = range(5)


def no_rule(checked: CheckedSeries, keep: Keep, newest: float) -> Kept:
    if not keep.has_rule:
        for checkpoint in (*checked.usable, *checked.diverged):
            # The trainer has removed it already, and `hold` kept it only for an average.
            if not checkpoint.held_only:
                yield checkpoint, Reason("no rule is set", (UNRULED, checkpoint.time))


def best(checked: CheckedSeries, keep: Keep, newest: float) -> Kept:
    for metric in keep.metrics:
        for rank, checkpoint in enumerate(
            checked.first(keep.max_save or 1, ranked(checked.usable, metric)), 1
        ):
            yield checkpoint, Reason(f"best {metric.name} #{rank}", (BEST, -rank) if rank > 1 else None)


def last(checked: CheckedSeries, keep: Keep, newest: float) -> Kept:
    places = keep.newest_places
    if places > 1:
        for rank, checkpoint in enumerate(checked.first(places, reversed(checked.usable)), 1):
            yield checkpoint, Reason(f"last #{rank}", (LAST, -rank))


def every(checked: CheckedSeries, keep: Keep, newest: float) -> Kept:
    if (interval := keep.every) is None:
        return
    for multiple, group in groupby(checked.usable, lambda checkpoint: checkpoint.step // interval):
        for checkpoint in checked.first(1, group):
            if multiple or checkpoint.step == 0:
                yield checkpoint, Reason(f"every {interval}", (MILESTONE, checkpoint.time))


def within(checked: CheckedSeries, keep: Keep, newest: float) -> Kept:
    if keep.within is None:
        return
    text = f"within {duration_text(keep.within)} of the newest"
    for checkpoint in checked.usable:
        if newest - checkpoint.time <= keep.within:
            yield checkpoint, Reason(text, (RECENT, checkpoint.time))


RULES: tuple[Rule, ...] = (best, last, every, within, no_rule)
