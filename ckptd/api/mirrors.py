"""A run's mirror as `plan`, `status` and the live view show it."""

import time

from ckptd.model.copies import below
from ckptd.model.plan import Plan
from ckptd.model.report import CopyReport, MirrorReport
from ckptd.model.scores import unpacked


def mirror_report(plan: Plan) -> MirrorReport | None:
    if (mirror := plan.mirror) is None:
        return None
    copies = [
        CopyReport(
            name=each.copy.name,
            url=below(mirror.location, each.copy.path) if each.copy.id else None,
            kind=each.copy.kind,
            step=each.copy.step,
            size=each.copy.size,
            metrics=unpacked(each.copy.scores),
            action=each.action,
            reasons=list(each.reasons),
        )
        for each in mirror.decisions
    ]
    return MirrorReport(
        url=mirror.location,
        copies=copies,
        waiting=len(mirror.waiting),
        waiting_bytes=sum(each.size for each in mirror.waiting),
        behind_seconds=mirror.behind_for(time.time()),
        newest_step=mirror.newest_step,
        checked_at=mirror.checked_at,
        error=mirror.error or None,
    )
