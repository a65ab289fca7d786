"""Joins rules, protections and averages' inputs into a decision for each checkpoint."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ckptd.config.policy import Keep, Policy
from ckptd.model.context import Context
from ckptd.model.metric import Metric
from ckptd.model.plan import Decision, Reason
from ckptd.model.run import Checkpoint
from ckptd.model.text import duration_text
from ckptd.policy import protections
from ckptd.policy.averages import Planned
from ckptd.policy.health import CheckedSeries, ranked
from ckptd.policy.rules import MILESTONE, RECENT, RULES, UNRULED, Kept
from ckptd.policy.selection import select

Reasons = Mapping[str, list[Reason]]


def _gathered(*sources: Kept) -> Reasons:
    reasons: defaultdict[str, list[Reason]] = defaultdict(list)
    for source in sources:
        for checkpoint, reason in source:
            if reason not in reasons[checkpoint.name]:
                reasons[checkpoint.name].append(reason)
    return dict(reasons)


def placed(all_series: Sequence[CheckedSeries], keep: Keep, averages: Sequence[Planned] = ()) -> Reasons:
    """The checkpoints that fill a place, and so push others out."""
    newest = max((each.time for checked in all_series for each in checked.usable), default=0.0)
    return _gathered(
        *(rule(checked, keep, newest) for checked in all_series for rule in RULES),
        protections.newest(all_series),
        *(_inputs(checked, averages) for checked in all_series),
    )


def _inputs(checked: CheckedSeries, averages: Sequence[Planned]) -> Kept:
    for planned in averages:
        series = checked.series
        if series.superseded or series.not_averaged or planned.plan.series != series.key:
            continue
        selection = (
            select(checked, planned.average, planned.accumulator)
            if checked.verified_only
            else planned.selection
        )
        role = "not yet folded into" if planned.average.running else "input of"
        for checkpoint in selection.inputs:
            yield checkpoint, Reason(f"{role} {planned.plan.name}")
        for checkpoint in selection.upcoming:
            yield checkpoint, Reason(f"next input of {planned.plan.name}")


def ranking_metrics(keep: Keep, averages: Sequence[Planned]) -> list[Metric]:
    by = [each.average.metric for each in averages if each.average.ranked and each.average.metric]
    return list(dict.fromkeys([*keep.metrics, *by]))


def protected(
    all_series: Sequence[CheckedSeries],
    keep: Keep,
    metrics: Sequence[Metric],
    context: Context,
    policy: Policy,
    now: float,
) -> Reasons:
    given_up_before = None if policy.evaluate else now - keep.unscored_for
    return _gathered(
        *(protections.troubled(checked) for checked in all_series),
        *(protections.claimed(checked, context) for checked in all_series),
        *(
            protections.unscored(checked, metric, given_up_before)
            for checked in all_series
            for metric in metrics
        ),
    )


def decide(
    checked: CheckedSeries, keep: Keep, places: Reasons, guards: Reasons, kept_in_doubt: set[str]
) -> list[Decision]:
    """`kept_in_doubt` names what would stay if every unverified checkpoint proved bad."""
    # Milestones and recent saves grow with the run. A removal leans only on the nearest earlier one.
    stand_ins = tuple(
        each
        for each in checked.usable
        if any(
            reason.worth is None or reason.worth[0] not in (UNRULED, RECENT, MILESTONE)
            for reason in places.get(each.name, ())
        )
    )
    diverged = {each.name for each in checked.diverged}
    ranks = {
        metric: {each.name: rank for rank, each in enumerate(ranked(checked.usable, metric), 1)}
        for metric in keep.metrics
    }
    decisions = []
    earlier: tuple[Checkpoint, ...] = ()
    for checkpoint in checked.series.checkpoints:
        reasons = [*places.get(checkpoint.name, ()), *guards.get(checkpoint.name, ())]
        if checkpoint.name in places:
            earlier = (checkpoint,)
        if reasons:
            worths = [reason.worth for reason in reasons if reason.worth is not None]
            texts = tuple(reason.text for reason in reasons)
        else:
            worths = []
            texts = ("diverged",) if checkpoint.name in diverged else _passed_by(checkpoint, keep, ranks)
        decisions.append(
            Decision(
                checkpoint=checkpoint,
                series=checked.series.key,
                remove=not reasons,
                reasons=texts,
                waits_for="verified" if not reasons and checkpoint.name in kept_in_doubt else "",
                instead=() if reasons else (*stand_ins, *earlier),
                worth=max(worths) if reasons and len(worths) == len(reasons) else None,
                diverged=checkpoint.name in diverged,
            )
        )
    return decisions


def _passed_by(
    checkpoint: Checkpoint, keep: Keep, ranks: Mapping[Metric, Mapping[str, int]]
) -> tuple[str, ...]:
    """What each rule has against it."""
    if not keep.has_rule:
        return ("the trainer removed it, and no average needs it any more",)
    texts = [
        f"{metric.name} ranks #{rank[checkpoint.name]}, outside the best {keep.max_save or 1}"
        if checkpoint.name in rank
        else f"no {metric.name} is coming"
        for metric, rank in ranks.items()
    ]
    places = keep.newest_places
    if places > 1 or not texts:
        texts.append(f"older than the newest {places}" if places > 1 else "older than the newest")
    if keep.every:
        texts.append(f"not the first past a multiple of {keep.every}")
    if keep.within is not None:
        texts.append(f"not within {duration_text(keep.within)} of the newest")
    return tuple(texts)
