"""The stage that applies a sweep's verdict to one run."""

from collections.abc import Sequence

from msgspec.structs import replace

from ckptd.model.mirror import MirrorPlan
from ckptd.model.plan import Decision, Reason
from ckptd.model.run import Checkpoint
from ckptd.model.sweep import Standing, Verdict
from ckptd.policy.retention import protections
from ckptd.policy.retention.trash import SWEEP, for_a_day
from ckptd.policy.situation import Situation
from ckptd.policy.sweep.standing import finishing_until, swept_record, unscored


def is_out(situation: Situation) -> bool:
    verdict = situation.context.verdict
    return bool(verdict and verdict.is_out and situation.policy.sweep and not situation.run.doubt)


def decide(situation: Situation, standing: Standing | None, decisions: list[Decision]) -> list[Decision]:
    """A run that is out keeps only what is pinned, needed by something else, or unscored."""
    verdict = situation.context.verdict
    if standing is None:
        return decisions
    if not (verdict and is_out(situation)):
        # Other runs may go because of these models, so no budget may evict them.
        best = Reason("best", "best {subject} #{number}", standing.metric.name, 1)
        return [
            replace(each, why=(*each.why, best), worth=None)
            if situation.policy.evict and not each.remove and each.checkpoint.path in standing.files
            else each
            for each in decisions
        ]
    kept = _kept(situation, standing)
    return [
        Decision(checkpoint=each.checkpoint, series=each.series, remove=False, why=tuple(why))
        if (why := kept.get(each.checkpoint.name))
        else _removal(_with_aliases(situation, each.checkpoint), each.series, verdict)
        for each in decisions
    ]


def _kept(situation: Situation, standing: Standing) -> dict[str, list[Reason]]:
    run, context = situation.run, situation.context
    released = () if situation.now < finishing_until(run) else run.ending.own_needs
    kept: dict[str, list[Reason]] = {}
    for checked in situation.series:
        for each, reason in protections.claimed(checked, context):
            if reason.kind != "needed" or reason.subject not in released:
                kept.setdefault(each.name, []).append(reason)
    # Once its scored neighbours have gone, a checkpoint that the log passed over would look unscored again.
    swept = swept_record(run, context.facts)
    going = set(swept.going if swept and standing.was_swept else ())
    reason = Reason("unscored", "it has no {subject}, so it may be the best", standing.metric.name)
    for each in unscored(situation, standing.metric):
        if each.identity not in going:
            kept.setdefault(each.name, []).append(reason)
    return kept


def _with_aliases(situation: Situation, checkpoint: Checkpoint) -> Checkpoint:
    """Its other names, such as `last.ckpt`, go into the trash with it and come back with it."""
    for alias in situation.run.ending.aliases.get(checkpoint.name, ()):
        if alias.name not in situation.context.pins:
            members, files = (*checkpoint.members, alias.name), (*checkpoint.files, *alias.files)
            checkpoint = replace(checkpoint, members=members, files=files)
    return checkpoint


def _removal(checkpoint: Checkpoint, series: str, verdict: Verdict) -> Decision:
    return Decision(
        checkpoint=checkpoint,
        series=series,
        remove=True,
        why=(Reason(SWEEP, subject=verdict.words),),
        waits_for=verdict.waits_for,
        relies_on=verdict.relies_on,
    )


def leftovers(
    situation: Situation, decisions: Sequence[Decision], mirror: MirrorPlan | None
) -> tuple[Decision, ...]:
    """The removals of its averages. They wait for whatever the removals of its checkpoints wait for."""
    context, verdict = situation.context, situation.context.verdict
    if not (verdict and is_out(situation)) or context.owed_archive or context.no_trash or context.in_flight:
        return ()
    waits_for = next((each.waits_for for each in decisions if each.waits_for), verdict.waits_for)
    if mirror and not waits_for and any(each.action == "upload" for each in mirror.decisions):
        waits_for = "mirrored"
    return tuple(
        for_a_day(replace(_removal(each, "", verdict), waits_for=waits_for), situation.keep.trash_for)
        for each in context.made
        if not each.needed and each.name not in context.pins
    )
