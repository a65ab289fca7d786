"""The stages that take more from a run than the rules do: eviction and slimming."""

from collections.abc import Sequence

from msgspec.structs import replace

from ckptd.model.plan import Decision, Reason
from ckptd.model.run import Checkpoint
from ckptd.policy.health import CheckedSeries
from ckptd.policy.ranking import likely_metric, ranked
from ckptd.policy.retention import protections
from ckptd.policy.retention.rules import BEST, UNRULED
from ckptd.policy.situation import Situation

_EXCLUDED = Reason("excluded", "excluded by a ckptd.toml, though it counts against the watch's budget")


def _best(situation: Situation) -> dict[str, Reason]:
    """Each series' best by every metric of the rules, and by the one that the run is shown by."""
    names = {name for each in situation.run.checkpoints for name in each.metrics}
    wanted = situation.policy.wanted_metrics[:1]
    likely = [likely_metric(names)] if not wanted or situation.policy.limits.local_metrics else []
    return {
        each.name: Reason("best", "best {subject} #{number}", metric.name, 1)
        for metric in filter(None, (*likely, *wanted, *situation.keep.metrics))
        for checked in situation.series
        for each in ranked(checked.usable, metric)[:1]
    }


def with_worth(situation: Situation, decisions: list[Decision]) -> list[Decision]:
    """Settle what eviction may take: not a run's best, but all that only a `ckptd.toml` holds."""
    limits, excluded = situation.policy.limits, situation.context.evict_only
    if not (situation.policy.evict or excluded):
        return decisions
    best = _best(situation)
    local = {"input", "not folded"} if limits.local_averages else set()
    local |= {"unscored"} if limits.local_metrics else set()

    def weighed(each: Decision) -> Decision:
        checkpoint = each.checkpoint
        if each.remove and checkpoint.name in excluded:
            worth = UNRULED, checkpoint.time
            each = Decision(
                checkpoint=checkpoint, series=each.series, remove=False, why=(_EXCLUDED,), worth=worth
            )
        elif not each.remove and {reason.kind for reason in each.why if reason.worth is None} <= local:
            each = replace(each, worth=each.worth or (BEST, 0))
        if each.worth is not None and checkpoint.name in best:
            return replace(each, why=(*each.why, best[checkpoint.name]), worth=None)
        return each

    return list(map(weighed, decisions))


def evict(situation: Situation, decisions: list[Decision]) -> tuple[list[Decision], set[str]]:
    """Remove what the limits call for. Also returns the names of the checkpoints to verify first."""
    evicted = situation.context.pressure.evict
    if not (evicted and situation.policy.evict):
        return decisions, set()
    # Only the best and the newest are sure to stay, so they must be healthy before the others go.
    staying = {each.name for checked in situation.series for each in checked.usable[-1:]}
    staying |= _best(situation).keys() & {each.checkpoint.name for each in decisions if not each.remove}
    resume = {each.name for each in protections.resume_points(situation.series)}
    staying |= resume
    instead = tuple(each.checkpoint for each in decisions if each.checkpoint.name in staying)
    is_unsure = any(
        staying & (one.unverified | one.stale) or resume & one.optimizer_unverified
        for one in situation.series
    )
    waits_for = "verified" if is_unsure else ""

    def decided(each: Decision) -> Decision:
        if each.worth is None or each.checkpoint.name not in evicted:
            return each
        reason = Reason("evicted", "evicted to meet {subject}", evicted[each.checkpoint.name])
        return replace(each, remove=True, why=(reason,), waits_for=waits_for, instead=instead)

    return list(map(decided, decisions)), staying


def slim(
    situation: Situation, decisions: list[Decision], uncopied: frozenset[str], *, later: bool
) -> tuple[list[Decision], set[str]]:
    """Apply `optimizer_last`, unless it is for `later`. Also returns the names to verify first."""
    count, context = situation.keep.optimizer_last, situation.context
    if count is None or situation.run.doubt or context.no_trash:
        return decisions, set()
    count = count if may_lose_all_optimizers(situation) else max(1, count)
    staying = {each.checkpoint.name for each in decisions if not each.remove}
    kept = [
        replace(one, usable=tuple(each for each in one.usable if each.name in staying))
        for one in situation.series
    ]
    # The mirror is to get them whole.
    spared = context.evict_only | uncopied
    spared |= {each.name for checked in kept for each, _ in protections.claimed(checked, context)}
    in_the_end, _ = _slimmed(kept, count)
    now, to_verify = ({}, set()) if later else _slimmed([checked.only_verified() for checked in kept], count)
    reason = Reason("slim", "optimizer state stays only in the newest {number}", number=count)
    reason = reason if count else Reason("slim", "the run has ended, and keeps no optimizer state")

    def decided(each: Decision) -> Decision:
        name = each.checkpoint.name
        if name in spared or (name not in in_the_end and name not in now):
            return each
        return (
            replace(each, slim=reason, instead=now[name]) if name in now else replace(each, slim_later=True)
        )

    return list(map(decided, decisions)), to_verify


def may_lose_all_optimizers(situation: Situation) -> bool:
    """Whether the run has ended, so that nothing will resume it. `prune --idle-for` takes only such runs."""
    pruning = situation.context.pruning
    return bool(situation.activity.ended_by or (pruning and pruning.idle_for is not None))


def _slimmed(kept: Sequence[CheckedSeries], count: int) -> tuple[dict[str, tuple[Checkpoint, ...]], set[str]]:
    """By the name of each that loses its optimizer: those that keep theirs. And the names to verify."""
    spared = {each.name for each, _ in protections.newest(kept)} if count else set()
    instead: dict[str, tuple[Checkpoint, ...]] = {}
    to_verify = set()
    for checked in kept:
        having = [each for each in checked.usable if each.has_optimizer]
        if count:
            whole = _keep_optimizer(checked, having, count)
            to_verify |= {
                each.name for each in whole[-count:] if each.name not in checked.stale or having[count:]
            }
        else:
            # An optimizer may hold the only sound copy of weights that nobody has read.
            whole = [each for each in having if not checked.fills_place(each)]
            to_verify |= {each.name for each in whole}
        spared |= {each.name for each in whole}
        instead |= {
            each.name: tuple(whole[-count:] if count else ()) for each in having if each.name not in spared
        }
    return instead, to_verify


def _keep_optimizer(checked: CheckedSeries, having: Sequence[Checkpoint], count: int) -> list[Checkpoint]:
    """The newest checkpoints with optimizer state, down to the last of `count` verified ones."""
    whole = list(checked.first(count, filter(checked.may_resume, having[::-1])))
    return [each for each in having if len(whole) < count or each.step >= whole[-1].step]
