"""A run's mirror as `plan`, `status` and the live view show it."""

import time
from pathlib import Path

from msgspec.structs import replace

from ckptd.model.copies import below
from ckptd.model.plan import Plan
from ckptd.model.report import CopyReport, MirrorReport
from ckptd.model.scores import unpacked
from ckptd.policy.mirror.uploads import small_files_of
from ckptd.store.files.run_directory import RunDirectory
from ckptd.survey.survey import Survey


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


def mirror_with_files(survey: Survey, root: Path) -> MirrorReport | None:
    if (report := mirror_report(survey.plan)) is None or not survey.plan.decisions:
        return report
    from ckptd.jobs.small_files import choose

    with RunDirectory(survey.run.path, survey.run.home) as run:
        files, left_out = choose(run, root, small_files_of(survey.run, survey.policy))
    return replace(report, files=files, left_out=left_out)
