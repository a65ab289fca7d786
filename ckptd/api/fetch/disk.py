"""Compares what the directory has with the copy that a resume would take."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ckptd.api.fetch.choosing import Wanted
from ckptd.api.fetch.outdated import is_same_training
from ckptd.api.mirrors import MirroredRun
from ckptd.api.picks import latest_save
from ckptd.api.runs import EmptyRunError
from ckptd.discovery.timeline.copies import are_times_believed
from ckptd.model.copies import Copy
from ckptd.model.errors import CkptdError, UsageError
from ckptd.model.run import Checkpoint, Run, digest
from ckptd.model.sighting import Arrival, History, Sighting
from ckptd.policy.resuming import lead
from ckptd.remote.manifest import CopyManifest
from ckptd.survey.survey import Survey

# So many of the directory's saves are looked for in the mirror, to tell whether it is the same training.
_COMPARED = 20


class OnDisk(NamedTuple):
    # The save to resume from, if it is ahead of the mirror.
    ahead: Path | None = None
    # Otherwise by run and name: the sightings that keep the directory's saves behind the fetched one.
    behind: Mapping[Path, dict[str, Sighting]] = {}


def on_disk(directory: Path, run: MirroredRun, copy: Copy | None, wanted: Wanted, *, deep: bool) -> OnDisk:
    if not (wanted.resumes and wanted.run is None and directory.exists()):
        return OnDisk()
    try:
        survey, save = latest_save(directory, wanted.series, deep=deep, is_one_job=wanted.is_one_job)
    except CkptdError as error:
        # Saves that are all unfit are no first start either.
        if copy or isinstance(error, EmptyRunError | UsageError):
            return OnDisk()
        raise
    if copy is None or _is_ahead(survey, save, run, copy):
        return OnDisk(ahead=survey.run.locate(save.path))
    return OnDisk(behind={survey.run.path: _dated_back(survey, run, copy)})


def _copy_of(survey: Survey, save: Checkpoint, run: MirroredRun) -> CopyManifest | None:
    """By its contents, since a directory that was copied here may have lost its times."""
    sighting = survey.run.sightings.get(save.name)

    def is_same(each: CopyManifest) -> bool:
        if sighting and each.sighting:
            return sighting.fingerprint == each.sighting.fingerprint
        return lead(save.counters, each.copy.counters) == 0

    return next(
        (each for each in run.catalogue.manifests if each.copy.name == save.name and is_same(each)), None
    )


def _is_ahead(survey: Survey, save: Checkpoint, run: MirroredRun, copy: Copy) -> bool:
    """Within one training the counters decide. Of two trainings, the one that saved last goes on."""
    if _copy_of(survey, save, run) or (
        save in survey.run.unnumbered and copy.has_optimizer > save.has_optimizer
    ):
        return False
    facts, fetched = survey.context.facts, survey.context.fetched
    is_related = is_same_training(facts, fetched, run.lineage)
    is_related |= any(
        _copy_of(survey, each, run) in run.manifests for each in survey.run.checkpoints[-_COMPARED:]
    )
    is_rewound = any(each.time > copy.time for series in survey.run.series for each in series.rewinds)
    by_counters = (is_related and not is_rewound) or _has_lost_times(survey.run)
    ahead = lead(save.counters, copy.counters)
    return ahead > 0 if by_counters and ahead else save.time > copy.time


def _has_lost_times(run: Run) -> bool:
    """By the files as they are now, whatever the home remembers of them."""

    def arrival(save: Checkpoint) -> Arrival:
        return Arrival(
            save.name, save.step, max((each.mtime_ns for each in save.files), default=0) / 1e9, save.size
        )

    ordered = (sorted(map(arrival, each.checkpoints), key=lambda one: one.time) for each in run.series)
    return not are_times_believed(History(tuple(each)) for each in ordered)


def _dated_back(survey: Survey, run: MirroredRun, copy: Copy) -> dict[str, Sighting]:
    """A lower step with a later time would pass for a rewind, and leave the fetched save behind."""
    found = {}
    lower = (each for each in survey.run.checkpoints if each.step < copy.step)
    for count, save in enumerate(sorted(lower, key=lambda each: -each.step), 1):
        sighting = survey.run.sightings.get(save.name)
        if sighting and any(file.mtime_ns / 1e9 > copy.time for file in save.files):
            known = (manifest := _copy_of(survey, save, run)) and manifest.sighting
            earlier = known or replace(sighting, time=min(sighting.time, copy.time - count), overwrote=None)
            identity = earlier.identity if known else digest(earlier.identity)
            found[save.name] = replace(
                earlier, identity=identity, stamps=(*earlier.stamps, save.stamp), superseded_at=0.0
            )
    return found
