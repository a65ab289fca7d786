"""Holds a daemon that took over to the policy of the one before it."""

from msgspec.structs import replace

from ckptd.model.plan import Decision, Plan, Reason

_SPARED = Reason("taken over", "kept by the policy of the daemon that this one took over from")


def honouring(plan: Plan, other: Plan) -> Plan:
    """`plan`, removing nothing that `other` keeps."""
    theirs = {decision.checkpoint.name: decision for decision in other.decisions}

    def agreed(mine: Decision) -> Decision:
        their = theirs[mine.checkpoint.name]
        if mine.remove and not their.remove:
            return Decision(checkpoint=mine.checkpoint, series=mine.series, remove=False, why=(_SPARED,))
        waits_for = mine.waits_for or ("verified" if mine.remove and their.waits_for == "verified" else "")
        instead = tuple({each.name: each for each in (*mine.instead, *their.instead)}.values())
        return replace(
            mine,
            trash_for=max(mine.trash_for, their.trash_for),
            waits_for=waits_for,
            instead=instead,
            slim=mine.slim and their.slim,
        )

    decisions = tuple(map(agreed, plan.decisions))
    changing = {each.checkpoint.name for each in decisions if each.remove or each.slim}
    jobs = [job for job in plan.jobs if not job.prepares_removal or job.name in changing]
    keys = {job.key for job in jobs}
    jobs += [job for job in other.jobs if job.urgent and job.key not in keys]
    return replace(plan, decisions=decisions, jobs=tuple(jobs))
