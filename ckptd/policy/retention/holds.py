"""Which checkpoints get hard links, so that the trainer's own rotation does not take what the user wants."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from ckptd.model.plan import Decision, Reason
from ckptd.model.run import Checkpoint, State
from ckptd.policy.ranking import likely_metric, ranked
from ckptd.policy.retention import rotation
from ckptd.policy.retention.trash import for_a_day
from ckptd.policy.situation import Situation

# The kinds of reason that the user has asked for, beside those of a rule that have a worth.
_WANTED = {"best", "newest", "resume", "input", "not folded", "unscored", "pinned"}
# If no score ever comes, as for a misspelt metric, the trainer's limit must still limit the disk.
_MOST_UNSCORED = 5
_NEWEST_FOR_MIRROR = 2
# A name that has been saved this often is one that the trainer overwrites.
_OVERWRITTEN_AFTER = 3

_DELETED_RUN = Reason("released", "it was held for a run that has been deleted")
_NO_SCORE = Reason("released", "the trainer removed it, and it still has no score")


def for_mirror(situation: Situation) -> set[str]:
    """All that is held until the mirror has it, so that an outage cannot fill the disk."""
    policy, names = situation.policy, set()
    metrics = (policy.mirror.rules.metrics if policy.mirror else []) or policy.wanted_metrics
    for usable in (checked.usable for checked in situation.current):
        metric = next(iter(metrics), None) or likely_metric(name for each in usable for name in each.metrics)
        best = ranked(usable, metric)[:1] if metric else []
        names |= {each.name for each in (*usable[-_NEWEST_FOR_MIRROR:], *best)}
    return names


def to_hold(
    situation: Situation, decisions: Sequence[Decision], uncopied: frozenset[str]
) -> tuple[Checkpoint, ...]:
    run, policy = situation.run, situation.policy
    if not (rotation.may_go_on(situation) if policy.hold is None else policy.hold):
        return ()
    kinds = _WANTED if situation.keep.has_rule else {"input", "not folded", "unscored", "pinned"}
    if not (situation.keep.has_rule or policy.average or policy.hold):
        kinds = set()

    def is_wanted(reason: Reason) -> bool:
        return reason.kind in kinds or (situation.keep.has_rule and reason.worth is not None)

    names = uncopied & for_mirror(situation) if uncopied else frozenset()
    # One that waits to be removed may yet be needed, if what takes its place proves bad.
    names |= {
        each.checkpoint.name
        for each in decisions
        if each.waits_for == "verified" or (not each.remove and any(is_wanted(reason) for reason in each.why))
    }
    # A link shares its file's bytes, so it keeps nothing of a file that is overwritten in place.
    saved = Counter(each.name for history in run.histories.values() for each in history.arrivals)
    overwritten = {file.inode for each in run.loose for file in each.files}
    return tuple(
        each
        for each in run.checkpoints
        if each.name in names and each.state is State.COMPLETE and saved[each.name] < _OVERWRITTEN_AFTER
        if overwritten.isdisjoint(file.inode for file in each.files)
    )


def release(situation: Situation, decisions: list[Decision]) -> list[Decision]:
    """Remove what only a link keeps, where the reasons to keep it no longer stand."""
    reasons: dict[str, Reason] = {}
    starts = {one.series.key: one.series.checkpoints[0].step for one in situation.current}
    for series in (one.series for one in situation.series):
        # A trainer that keeps one save may delete it before it writes the next.
        is_over = situation.now >= situation.activity.live_until
        if series.superseded:
            is_over = starts.get(series.key, math.inf) <= series.checkpoints[0].step
        if is_over and all(each.held_only for each in series.checkpoints):
            reasons |= dict.fromkeys((each.name for each in series.checkpoints), _DELETED_RUN)
        else:
            held = (each.name for each in series.checkpoints[:-_MOST_UNSCORED] if each.held_only)
            reasons |= dict.fromkeys(held, _NO_SCORE)

    def decided(each: Decision) -> Decision:
        reason, kinds = reasons.get(each.checkpoint.name), {one.kind for one in each.why}
        is_released = kinds == {"unscored"} if reason is _NO_SCORE else kinds.isdisjoint(("pinned", "in use"))
        if reason is None or each.remove or not is_released or situation.run.doubt:
            return each
        return Decision(checkpoint=each.checkpoint, series=each.series, remove=True, why=(reason,))

    return list(map(decided, decisions))


def of_deleted_run(situation: Situation) -> Iterator[Decision]:
    for each in situation.context.held_for_nothing:
        if each.name not in situation.context.pins:
            removal = Decision(checkpoint=each, series="", remove=True, why=(_DELETED_RUN,))
            yield for_a_day(removal, situation.keep.trash_for)
