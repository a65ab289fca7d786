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
        lacking=list(mirror.lacking),
        left_out=mirror.left_out,
    )


def mirror_with_files(survey: Survey, root: Path) -> MirrorReport | None:
    if (report := mirror_report(survey.plan)) is None or not (survey.plan.decisions or survey.run.unnumbered):
        return report
    from ckptd.jobs.small_files import choose, others, places_of

    files, left_out = list[str](), dict(report.left_out)
    with (
        RunDirectory(survey.run.path, survey.run.home) as run,
        places_of(run, root, everything := small_files_of(survey.run, survey.policy)) as places,
    ):
        for directory, wanted in places.values():
            chosen, up = choose(directory, root, wanted), "" if directory is run else "../"
            files += (up + path for path in chosen.paths)
            left_out |= {up + path: why for path, why in chosen.left_out.items()}
            left_out |= others(run, wanted, chosen) if directory is run else {}
    outside = (path for path in everything.logs if path not in files and path.startswith("../"))
    return replace(report, files=files, left_out=dict.fromkeys(outside, "it is outside the run") | left_out)
