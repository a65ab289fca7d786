"""The rules of `[watch.keep]`. A rule only keeps: it names checkpoints, each with a reason."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Protocol

from ckptd.config.policy import Keep
from ckptd.model.metric import AUTO
from ckptd.model.plan import Reason
from ckptd.model.run import Checkpoint
from ckptd.model.text import duration_text
from ckptd.policy.health import CheckedSeries
from ckptd.policy.ranking import is_in_doubt, orders, ranked

Explained = Iterator[tuple[Checkpoint, Reason]]

# The first part of a reason's worth. Under `evict`, the lowest goes first.
UNRULED, RECENT, LAST, MILESTONE, BEST = range(5)


class Rule(Protocol):
    def describe(self, keep: Keep) -> list[str]:
        """What it keeps, for the policy's sentence. Empty where it is not set."""

    def keeps(self, checked: CheckedSeries, keep: Keep, newest: float) -> Explained:
        """`newest` is the time of the run's newest checkpoint, so that an idle run never expires."""

    def passes_over(self, checked: CheckedSeries, keep: Keep, going: Sequence[Checkpoint]) -> Explained:
        """Why it does not keep each of those that go."""

    def keeps_less(self, new: Keep, old: Keep) -> bool:
        """Whether it may release under `new` what it keeps under `old`."""


class BestRule:
    def describe(self, keep: Keep) -> list[str]:
        best = "the best" if (keep.max_save or 1) == 1 else f"the {keep.max_save} best"
        return [
            f"{best} by {each.name}" + f" ({'highest' if each.maximize else 'lowest'})" * (each.name != AUTO)
            for each in keep.metrics
        ]

    def keeps(self, checked: CheckedSeries, keep: Keep, newest: float) -> Explained:
        for metric in keep.metrics:
            is_sure = not is_in_doubt(checked.usable, metric)
            wording = "best {subject} #{number}" + ("" if is_sure else " under one reading")
            found = [
                (one, order) for one in checked.under_each_reading() for order in orders(one.usable, metric)
            ]
            for one, order in found:
                for rank, each in enumerate(one.first(keep.max_save or 1, order), 1):
                    worth = (BEST, -rank) if rank > 1 else None
                    yield each, Reason("best", wording, metric.name, rank, worth)

    def passes_over(self, checked: CheckedSeries, keep: Keep, going: Sequence[Checkpoint]) -> Explained:
        outside = f"{{subject}} ranks #{{number}}, outside the best {keep.max_save or 1}"
        for metric in keep.metrics:
            found = [ranked(checked.usable, metric), *orders(checked.usable, metric)[1:]]
            ranks = {each.name: rank for order in reversed(found) for rank, each in enumerate(order, 1)}
            for each in going:
                unranked = (
                    "no {subject} is coming"
                    if metric.score(each.metrics) is None
                    else "its {subject} is not finite"
                )
                if metric.name in each.readings:
                    unranked = "not among the best by {subject} under any reading"
                wording = outside if each.name in ranks else unranked
                yield each, Reason("not best", wording, metric.name, ranks.get(each.name, 0))

    def keeps_less(self, new: Keep, old: Keep) -> bool:
        return (
            not set(old.best_by) <= set(new.best_by)
            or (bool(old.best_by) and (new.max_save or 1) < (old.max_save or 1))
            or (bool(new.best_by) and new.unscored_for < old.unscored_for)
        )


class LastRule:
    def describe(self, keep: Keep) -> list[str]:
        return ["the newest" if keep.newest_places == 1 else f"the {keep.newest_places} newest"]

    def keeps(self, checked: CheckedSeries, keep: Keep, newest: float) -> Explained:
        if keep.newest_places > 1:
            for rank, each in enumerate(checked.first(keep.newest_places, reversed(checked.usable)), 1):
                yield each, Reason("last", "last #{number}", "", rank, (LAST, -rank))

    def passes_over(self, checked: CheckedSeries, keep: Keep, going: Sequence[Checkpoint]) -> Explained:
        places = keep.newest_places
        if places > 1 or not keep.best_by:
            reason = Reason("not last", "older than the newest" + " {number}" * (places > 1), "", places)
            yield from ((each, reason) for each in going)

    def keeps_less(self, new: Keep, old: Keep) -> bool:
        return new.newest_places < old.newest_places


class EveryRule:
    def describe(self, keep: Keep) -> list[str]:
        return [f"one every {keep.every} steps"] if keep.every else []

    def keeps(self, checked: CheckedSeries, keep: Keep, newest: float) -> Explained:
        if interval := keep.every:
            for multiple, group in groupby(checked.usable, lambda each: each.step // interval):
                for each in checked.first(1, group):
                    if multiple or each.step == 0:
                        yield each, Reason("every", "every {number}", "", interval, (MILESTONE, each.time))

    def passes_over(self, checked: CheckedSeries, keep: Keep, going: Sequence[Checkpoint]) -> Explained:
        if keep.every:
            reason = Reason("not every", "not the first past a multiple of {number}", "", keep.every)
            yield from ((each, reason) for each in going)

    def keeps_less(self, new: Keep, old: Keep) -> bool:
        return old.every is not None and (new.every is None or old.every % new.every != 0)


class DoublingRule:
    def describe(self, keep: Keep) -> list[str]:
        return [f"{keep.per_doubling} for each doubling of the step"] if keep.per_doubling else []

    def keeps(self, checked: CheckedSeries, keep: Keep, newest: float) -> Explained:
        if count := keep.per_doubling:
            # A step has reached 2^(k/N) if its Nth power has more than k bits. No rounding can err there.
            started = (each for each in checked.usable if each.step > 0)
            for _, group in groupby(started, lambda each: (each.step**count).bit_length()):
                for each in checked.first(1, group):
                    yield (
                        each,
                        Reason("per doubling", "{number} per doubling", "", count, (MILESTONE, each.time)),
                    )

    def passes_over(self, checked: CheckedSeries, keep: Keep, going: Sequence[Checkpoint]) -> Explained:
        if count := keep.per_doubling:
            reason = Reason("not per doubling", "not the first past a step 2^(k/{number})", "", count)
            yield from ((each, reason) for each in going)

    def keeps_less(self, new: Keep, old: Keep) -> bool:
        return old.per_doubling is not None and (
            not new.per_doubling or new.per_doubling % old.per_doubling != 0
        )


class WithinRule:
    def describe(self, keep: Keep) -> list[str]:
        return [] if keep.within is None else [f"all within {duration_text(keep.within)} of the newest"]

    def keeps(self, checked: CheckedSeries, keep: Keep, newest: float) -> Explained:
        if keep.within is not None:
            span = duration_text(keep.within)
            for each in checked.usable:
                if newest - each.time <= keep.within:
                    yield (
                        each,
                        Reason("within", "within {subject} of the newest", span, 0, (RECENT, each.time)),
                    )

    def passes_over(self, checked: CheckedSeries, keep: Keep, going: Sequence[Checkpoint]) -> Explained:
        if keep.within is not None:
            reason = Reason("not within", "not within {subject} of the newest", duration_text(keep.within))
            yield from ((each, reason) for each in going)

    def keeps_less(self, new: Keep, old: Keep) -> bool:
        return old.within is not None and (new.within is None or new.within < old.within)


RULES: tuple[Rule, ...] = (BestRule(), LastRule(), EveryRule(), DoublingRule(), WithinRule())
