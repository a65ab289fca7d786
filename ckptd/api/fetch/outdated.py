"""A node that a training comes back to has earlier versions of `last.ckpt` and the like."""

from msgspec.structs import replace

from ckptd.api.fetch.choosing import warn
from ckptd.model.copies import Lineage
from ckptd.model.plan import Decision, Reason
from ckptd.model.run import stand_in
from ckptd.model.stored import Facts, Fetched
from ckptd.policy.retention.trash import for_a_day
from ckptd.remote.download import InTheWayError
from ckptd.remote.manifest import CopyManifest
from ckptd.store import homes, removal
from ckptd.store.files.run_directory import RunDirectory

_WHY = "the mirror has a later version"


def is_outdated(run: RunDirectory, manifest: CopyManifest) -> bool:
    times = [file.mtime_ns for member in manifest.members[:1] for file in run.files(member)]
    copied = {file.mtime_ns for file in manifest.files}
    return manifest.copy.unnumbered and bool(times) and copied.isdisjoint(times) and max(times) < max(copied)


def is_same_training(facts: Facts | None, fetched: Fetched | None, lineage: Lineage) -> bool:
    """Whether a directory was mirrored or fetched as a part of it."""
    known = set(fetched.ancestors if fetched else ())
    if facts and facts.mirror:
        known = {facts.mirror.lineage.run} if facts.mirror.emptied_at == facts.emptied_at else set()
    return not known.isdisjoint((lineage.run, *lineage.ancestors))


def to_trash(run: RunDirectory, manifest: CopyManifest) -> None:
    """Move what has the copy's paths there, for a day."""
    members = tuple(filter(run.status, manifest.members))
    files = tuple(file for member in members for file in run.files(member))
    earlier = replace(stand_in(manifest.copy.name), members=members, files=files)
    decision = for_a_day(
        Decision(checkpoint=earlier, series="", remove=True, why=(Reason("resume", _WHY),)), 0.0
    )
    no_trash = homes.why_no_trash(run.path, run.home_path, wanted_inside=False)
    if no_trash or removal.remove(run, decision, removal.entry_for(decision, Facts())):
        raise InTheWayError(run.path / earlier.name)
    warn(f"{run.path / earlier.name} is in the trash, since {_WHY}")
