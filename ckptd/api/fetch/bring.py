"""`ckptd.fetch`: brings a checkpoint or an average back from a mirror or an archive."""

import os
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, NamedTuple, overload

from msgspec.structs import replace

from ckptd.api.fetch import small_files
from ckptd.config.location import local_path
from ckptd.config.remote import location_of
from ckptd.model.copies import Copy, Lineage, copied_path
from ckptd.model.errors import CkptdError, CkptdWarning, DamagedError, UsageError
from ckptd.model.layout import STATE
from ckptd.model.metric import Metric
from ckptd.model.scores import StoredScores
from ckptd.model.sighting import Sighting
from ckptd.model.text import listed
from ckptd.policy.mirror import choice
from ckptd.remote import download
from ckptd.remote.catalogue import Catalogue, catalogue_of, runs_below
from ckptd.remote.manifest import CopyManifest
from ckptd.remote.protocol import Store
from ckptd.remote.stores import open_store
from ckptd.store import fetching, homes, pins, placeholders, state
from ckptd.store.files import access, change_times, locks
from ckptd.store.files.directory import Directory
from ckptd.store.files.run_directory import RunDirectory
from ckptd.store.scratch import LOCK, staging_in

PathLike = str | os.PathLike[str]
# Gets the bytes that are there so far, and the bytes in all.
Progress = Callable[[int, int], None]

STAGING = f"{STATE}/fetching"
_SMALL_FILES = "small-files"
# The run's daemon may prune or replace a copy while it is being fetched.
_ATTEMPTS = 3


class _Wanted(NamedTuple):
    best: str | None
    step: int | None
    average: str | None
    series: str | None
    run: str | None
    include_averages: bool

    @property
    def resumes(self) -> bool:
        return (self.best, self.step, self.average) == (None, None, None)


def _warn(text: str) -> None:
    warnings.warn(text, CkptdWarning, stacklevel=2)


@overload
def fetch(
    url: PathLike,
    directory: PathLike,
    *,
    best: str | None = None,
    step: int | None = None,
    average: str | None = None,
    include_averages: bool = False,
    series: str | None = None,
    run: str | None = None,
    missing_ok: Literal[False] = False,
    progress: Progress | None = None,
) -> Path: ...
@overload
def fetch(
    url: PathLike,
    directory: PathLike,
    *,
    best: str | None = None,
    step: int | None = None,
    average: str | None = None,
    include_averages: bool = False,
    series: str | None = None,
    run: str | None = None,
    missing_ok: bool,
    progress: Progress | None = None,
) -> Path | None: ...
def fetch(
    url: PathLike,
    directory: PathLike,
    *,
    best: str | None = None,
    step: int | None = None,
    average: str | None = None,
    include_averages: bool = False,
    series: str | None = None,
    run: str | None = None,
    missing_ok: bool = False,
    progress: Progress | None = None,
) -> Path | None:
    """Bring a run's newest resumable step from its mirror into `directory`, and return its path.

    `best`, `step` and `average` each choose something else. `run` names one of several runs that share the
    prefix. With `missing_ok`, None where there is nothing to fetch. A store that cannot be read is still an
    error, lest a script train anew. `progress` gets the bytes so far, and the bytes in all.
    """
    if sum(each is not None for each in (best, step, average)) > 1:
        raise UsageError("choose only one of --best, --step and --average")
    if include_averages and not best:
        raise UsageError("--include-averages goes with --best METRIC")
    wanted, target = (
        _Wanted(best, step, average, series, run, include_averages),
        Path(os.path.realpath(local_path(directory))),
    )
    if target.exists() and not target.is_dir():
        raise UsageError(f"{directory} is not a directory: name the one that is to hold the run")
    store = open_store(location_of(url))
    for attempts_left in reversed(range(_ATTEMPTS)):
        catalogue = catalogue_of(store)
        if (chosen := _choose(store, catalogue, wanted, missing_ok)) is None:
            return None
        try:
            return _bring(store, catalogue, *chosen, wanted, target, progress)
        except (FileNotFoundError, DamagedError) as error:
            if not attempts_left or catalogue_of(store).manifests == catalogue.manifests:
                raise _with_advice(error, store, chosen[1]) from None
    raise AssertionError


def _with_advice(error: FileNotFoundError | DamagedError, store: Store, copy: Copy) -> Exception:
    if isinstance(error, FileNotFoundError) and store.location not in str(error.filename):
        return error
    cause = error if isinstance(error, DamagedError) else f"{error.filename} is missing"
    return DamagedError(
        f"{cause}, so {copy.name} was not fetched. `ckptd verify` marks a damaged copy, which fetch then "
        "passes over, and --step names another"
    )


def _lineage(copies: Sequence[Copy], run: str | None, location: str) -> Lineage:
    lineages = choice.runs_of(copies)
    if run is not None:
        lineages = [each.lineage for each in copies if each.lineage.run == run][-1:]
        if not lineages:
            raise UsageError(f"{location} has no run {run}: `ckptd fetch --list` shows its runs")
    if len(lineages) > 1:
        others = listed(each.run for each in lineages[1:])
        _warn(
            f"several runs share {location}. {lineages[0].run} saved last, and --run takes another: {others}"
        )
    return lineages[0] if lineages else Lineage("")


def _choose(
    store: Store, catalogue: Catalogue, wanted: _Wanted, missing_ok: bool
) -> tuple[Lineage, Copy] | None:
    location, everything = store.location, [each.copy for each in catalogue.manifests]
    if not (everything or catalogue.problems) and (runs := runs_below(store)):
        raise UsageError(f"{location} is not a run; name one of {listed(runs)}")
    lineage = _lineage(everything, wanted.run, location)
    own = [each for each in catalogue.manifests if lineage.has(each.copy)]
    problems = [
        *catalogue.problems,
        *(f"{each.copy.name} is damaged: {each.damage}" for each in own if each.damage),
    ]
    copy = _pick([each.copy for each in own if not each.damage], wanted)
    if copy:
        for problem in problems:
            _warn(problem)
        return lineage, copy
    steps = sorted({each.copy.step for each in own if each.copy.kind == "checkpoint"})
    # A run whose copies are all unfit is no first start.
    if missing_ok and not problems and not (wanted.resumes and steps):
        return None
    if wanted.average is not None:
        names = [each.copy.name for each in own if each.copy.kind == "average"]
        lack = f"has no average named {wanted.average}" + (f"; it has {listed(names)}" if names else "")
    elif not steps:
        lack = "has no checkpoint to fetch"
    else:
        what = "step that training can resume from" if wanted.resumes else "sound copy of that"
        lack = f"has no {what}; --step takes one of {listed(steps, 40)}"
    raise CkptdError("\n".join([f"{location} {lack}", *problems]))


def _pick(copies: Sequence[Copy], wanted: _Wanted) -> Copy | None:
    if wanted.average is not None:
        return choice.average_named(copies, wanted.average, wanted.series)
    if wanted.step is not None:
        return choice.at_step(copies, wanted.step, wanted.series)
    if wanted.best is not None:
        best, better = choice.best_by(copies, Metric.parse(wanted.best), wanted.series)
        if better and better.kind == "average" and not wanted.include_averages:
            _warn(f"the average {better.name} has a better score: --include-averages takes it")
        return better if wanted.include_averages else best
    return choice.newest_resumable(copies, wanted.series)


def _counter(total: int, progress: Progress | None) -> Callable[[int], None]:
    done = 0

    def report(count: int) -> None:
        nonlocal done
        done += count
        if progress:
            progress(min(done, total), total)

    return report


def _bring(
    store: Store,
    catalogue: Catalogue,
    lineage: Lineage,
    copy: Copy,
    wanted: _Wanted,
    target: Path,
    progress: Progress | None,
) -> Path:
    own = {each.copy.id: each for each in catalogue.manifests if lineage.has(each.copy) and not each.damage}
    target.mkdir(parents=True, exist_ok=True)
    if copy.kind == "average":
        home = homes.existing_home(target) or target
        with Directory.open(home) as directory, staging_in(directory, ".fetching") as staging:
            bring(store, [own[copy.id]], staging, directory, progress)
        return home / copied_path(copy.name)
    saves = [each.copy for each in own.values() if each.copy.kind == "checkpoint"]
    together = choice.with_partners(copy, saves)
    manifests = [own[each.id] for each in together]
    files = [each for each in own.values() if each.copy.kind == "files"]
    latest = max(
        files, key=lambda each: (each.copy.lineage.run == lineage.run, each.copy.created), default=None
    )
    # A run that resumes takes over all that there is. One from an earlier step branches off there.
    until = max(each.time for each in (saves if wanted.resumes else together))
    with _opened(target, own[copy.id].home_is_beside) as run, staging_in(run, STAGING) as staging:

        def remember() -> None:
            # A file that the run already has is not staged.
            fetched = [file.path for one in manifests for file in one.files]
            fetched += (file.path for file in run.files(STAGING))
            access.restrict(run, map(run.locate, fetched), ())
            sightings = {name: each for one in manifests for name, each in sightings_of(one).items()}
            fetching.record(run, sightings, lineage.up_to(until), time.time())
            if not wanted.resumes and run.status(state.OWNER):
                # The run's rules have let it go once, and would again.
                with locks.editing(run):
                    pins.add_restored(run, sightings)

        with staging.child(_SMALL_FILES, create=True) as staged:
            paths = small_files.stage(store, latest, staged, run) if latest else []
            bring(store, manifests, staging, run, progress, remember)
            if latest:
                small_files.publish(latest, paths, staged, run, together)
    return target / copied_path(copy.name)


def _opened(run: Path, is_beside: bool) -> RunDirectory:
    """It gets the kind of home that the mirrored run had, since its trainer may mind new entries."""
    # A download is renamed into the run, so its home cannot lie apart.
    wanted = homes.proposed(run, beside=is_beside, allows_hidden_entry=lambda: True)
    return RunDirectory(run, homes.make(run, wanted))


def sightings_of(manifest: CopyManifest) -> dict[str, Sighting]:
    """With the scores that have come since its upload. A rewind is for the run that gets it to judge."""
    if (sighting := manifest.sighting) is None:
        return {}
    scores = replace(sighting.scores or StoredScores(), values=manifest.copy.scores, provisional=False)
    return {copied_path(manifest.copy.name): replace(sighting, scores=scores, superseded_at=0.0)}


def bring(
    store: Store,
    manifests: Sequence[CopyManifest],
    staging: Directory,
    target: Directory,
    progress: Progress | None = None,
    when_staged: Callable[[], None] = lambda: None,
) -> None:
    """None of the copies appears in the target until all have been downloaded and checked."""
    members = [member for each in manifests for member in each.members]
    placeholders.delete(target, members)
    missing = [download.missing_from(target, each) for each in manifests]
    report = _counter(sum(file.size for files in missing for file in files), progress)
    # What an interrupted fetch of an older step has left would only take up room.
    for name in set(staging.names()) - {LOCK, _SMALL_FILES, *(each.copy.id for each in manifests)}:
        staging.delete(name)
    with ExitStack() as stack:
        places = [stack.enter_context(staging.child(each.copy.id, create=True)) for each in manifests]
        for manifest, files, staged in zip(manifests, missing, places, strict=True):
            download.stage(store, manifest, files, staged, report)
        when_staged()
        for manifest, staged in reversed(list(zip(manifests, places, strict=True))):
            download.publish(manifest, staged, target)
    change_times.renew_newest(target, members)
