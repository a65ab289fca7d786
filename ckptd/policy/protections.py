"""What stays whatever the rules say."""

from collections.abc import Sequence

from ckptd.model.facts import Facts
from ckptd.model.jobs import Archive
from ckptd.model.metric import Metric
from ckptd.model.plan import Reason
from ckptd.model.run import Checkpoint, State
from ckptd.policy.roster import Roster
from ckptd.policy.rules import Kept

PINNED = "pinned"


def newest(rosters: Sequence[Roster]) -> Kept:
    """The newest of each series, and the newest step from which the whole run can resume."""
    for roster in rosters:
        for checkpoint in roster.first(1, reversed(roster.usable)):
            yield checkpoint, Reason("newest")
    for superseded in (False, True):
        yield from resume_points([roster for roster in rosters if roster.series.superseded == superseded])


def resume_points(rosters: Sequence[Roster]) -> Kept:
    steps = [{checkpoint.step for checkpoint in roster.series.checkpoints} for roster in rosters]
    whole = [{each.step: each for each in roster.usable if each.resumable} for roster in rosters]
    for index, roster in enumerate(rosters):
        # Series that share a step save together. Each pair counts too, in case no step has all of them.
        partners = [other for other in range(len(rosters)) if steps[index] & steps[other]]
        for group in {tuple(partners), *((index, other) for other in partners)} - {()}:
            common = set.intersection(*(set(whole[member]) for member in group))
            for step in sorted(common, reverse=True):
                if whole[index][step] is not roster.usable[-1]:
                    yield whole[index][step], Reason("newest step that the whole run can resume from")
                if all(rosters[member].fills_place(whole[member][step]) for member in group):
                    break


def troubled(roster: Roster) -> Kept:
    for checkpoint in roster.series.checkpoints:
        if checkpoint.state is not State.COMPLETE:
            detail = f": {checkpoint.problem}" if checkpoint.problem else ""
            yield checkpoint, Reason(f"{checkpoint.state}{detail}")
        elif checkpoint.name in roster.damaged:
            yield checkpoint, Reason(f"damaged: {roster.damaged[checkpoint.name]}")
    if roster.diverged:
        yield roster.diverged[-1], Reason("newest diverged checkpoint, kept for the post-mortem")
    if not any(map(roster.fills_place, roster.usable)):
        for checkpoint in roster.diverged:
            yield checkpoint, Reason("diverged, and the series has no healthy checkpoint")


def claimed(roster: Roster, facts: Facts) -> Kept:
    """What a user, the trainer or a job in flight still needs."""
    busy = {
        checkpoint.name: f"in use by the job {job.label}"
        for job in facts.in_flight
        if not isinstance(job, Archive)
        for checkpoint in job.reads
    }
    for checkpoint in roster.series.checkpoints:
        if checkpoint.name in facts.pins:
            yield checkpoint, Reason(PINNED)
        for need in checkpoint.needed:
            yield checkpoint, Reason(need)
        if checkpoint.name in busy:
            yield checkpoint, Reason(busy[checkpoint.name])


def passed_over(roster: Roster, metric: Metric) -> list[Checkpoint]:
    """Those with no score, though there are scores on both sides of their step."""
    scored = [each.step for each in roster.series.checkpoints if metric.score(each.metrics) is not None]
    return [
        each
        for each in roster.usable
        if metric.score(each.metrics) is None
        and (
            (scored and scored[0] < each.step < scored[-1])
            or metric.score(dict.fromkeys(each.skipped, 0.0)) is not None
        )
    ]


def unscored(roster: Roster, metric: Metric, given_up_before: float | None) -> Kept:
    """`given_up_before` is None where ckptd itself will score the checkpoint in the end."""
    missing = [each for each in roster.usable if metric.score(each.metrics) is None]
    scored = [each for each in roster.usable if metric.score(each.metrics) is not None]
    if not any(map(roster.fills_place, scored)):
        for checkpoint in (*missing, *roster.diverged):
            yield checkpoint, Reason(f"no checkpoint has a score for {metric.name}")
        return
    released: set[str] = set()
    if given_up_before is not None and missing:
        released = {each.name for each in missing if each.scores_final}
        released |= {each.name for each in passed_over(roster, metric) if each.time < given_up_before}
    for checkpoint in missing:
        if checkpoint.name not in released:
            yield checkpoint, Reason(f"no {metric.name} yet")
