"""Leaves a run so that its trainer's own way to resume finds the checkpoint that ckptd has chosen."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ckptd import formats
from ckptd.api.fetch.choosing import warn
from ckptd.api.fetch.outdated import to_trash
from ckptd.api.picks import cut_off, quick_check, read_until_chosen
from ckptd.api.run.pointers import repoint
from ckptd.api.runs import survey_all
from ckptd.config.setup import Setup
from ckptd.formats.ranks import has_rank_file
from ckptd.model.layout import is_state
from ckptd.model.run import Checkpoint, Series, State
from ckptd.model.stored import TrashEntry
from ckptd.model.vocabulary import TENSOR_SUFFIXES, names_the_last
from ckptd.store import homes, removal, trash
from ckptd.store.files import locks
from ckptd.store.files.run_directory import RunDirectory
from ckptd.survey.survey import Survey


def _opened(survey: Survey) -> RunDirectory:
    return RunDirectory(survey.run.path, homes.make(survey.run.path, survey.run.home))


def _surveys(setup: Setup) -> list[Survey]:
    return [
        each.survey for each in survey_all(setup, read_logs=False, for_removal=False, unnumbered=True).runs
    ]


def _has_cut_file(survey: Survey, checkpoint: Checkpoint) -> bool:
    """Whether one of its files is cut short, whatever other ranks have written."""
    paths = (survey.run.locate(each.path) for each in checkpoint.files if each.path.endswith(TENSOR_SUFFIXES))
    return any(
        not path.stat().st_size or ((found := formats.inspect(path)) and found.state is State.INCOMPLETE)
        for path in paths
    )


def _why_it_stays(survey: Survey, checkpoint: Checkpoint, directory: RunDirectory) -> str:
    if checkpoint.state is State.UNREADABLE:
        return f"ckptd cannot read it: {checkpoint.problem}"
    if checkpoint.state is State.CHANGING or removal.is_open(directory, checkpoint):
        return "it may still be written"
    if checkpoint.may_lack_ranks and not _has_cut_file(survey, checkpoint):
        return "the rest of it may be on other nodes"
    return ""


def _to_trash(survey: Survey, checkpoint: Checkpoint, why: str) -> TrashEntry | None:
    with _opened(survey) as run:
        obstacle = _why_it_stays(survey, checkpoint, run)
        return to_trash(run, checkpoint, why, survey.context.facts, survey.policy.keep.trash_for, obstacle)


def make_way(setup: Setup, path: Path, undo: ExitStack) -> bool:
    """Move the checkpoint with this file to the trash, for a copy of the same name that is further on."""

    def put_back(survey: Survey, entry: TrashEntry) -> None:
        with _opened(survey) as directory, locks.editing(directory):
            trash.put_back(directory, entry)
        warn(f"{survey.run.locate(entry.path)} is back, since the copy could not take its place")

    for survey in _surveys(setup):
        for each in (*survey.run.checkpoints, *survey.run.unnumbered):
            if any(survey.run.locate(file.path) == path for file in each.files):
                if entry := _to_trash(survey, each, "the mirror's copy takes its place"):
                    undo.callback(put_back, survey, entry)
                return entry is not None
    return False


def _unsound(survey: Survey, series: Series, later: Sequence[Checkpoint]) -> Iterator[tuple[Checkpoint, str]]:
    """Those of `later` that a trainer must not resume from, each with the reason."""
    _, checked = read_until_chosen(
        survey,
        series,
        lambda checked: [each for each in checked.usable if each in later],
        partial(quick_check, survey),
        lambda health: health.full,
    )
    faults = (
        checked.damaged | checked.cannot_resume | {each.name: "it has diverged" for each in checked.diverged}
    )
    for each in later:
        if each.state is not State.COMPLETE:
            yield each, each.problem
        elif each.name in faults:
            yield each, faults[each.name]


def _lacks_files(checkpoint: Checkpoint, series: Series) -> bool:
    """Whether it was cut off between two files. A trainer may also save its optimizer only now and then."""
    before = series.checkpoints[: series.checkpoints.index(checkpoint)][-2:]
    names = {name for file in checkpoint.files for name in file.path.split("/")}
    return (
        checkpoint.state is State.COMPLETE
        and not (checkpoint.resumable or has_rank_file(names))
        and bool(before)
        and all(each.resumable and len(each.files) > len(checkpoint.files) for each in before)
    )


def _newer_unsound(survey: Survey, chosen: Checkpoint, resumed: Path) -> dict[str, tuple[Checkpoint, str]]:
    found = {
        each.name: (each, "the rest of its step was never saved")
        for each in cut_off(survey)
        if each.time > chosen.time
    }
    for series in survey.run.series:
        # A series of its own counts its steps in its own way.
        is_own = any(survey.run.locate(each.path) == resumed for each in series.checkpoints)
        later = [
            each
            for each in series.checkpoints
            if (each.step > chosen.step if is_own else each.time > chosen.time) and not is_state(each.path)
        ]
        found |= {each.name: (each, "it lacks files") for each in later if _lacks_files(each, series)}
        found |= {each.name: (each, why) for each, why in (_unsound(survey, series, later) if later else ())}
    for one in survey.run.unnumbered:
        is_newer = one.time > chosen.time or names_the_last(one.name)
        if is_newer and survey.run.locate(one.path) != resumed:
            alone = Series(key=one.name, label="", checkpoints=(one,))
            found |= {each.name: (each, why) for each, why in _unsound(survey, alone, [one])}
    return found


def make_newest(setup: Setup, survey: Survey, chosen: Checkpoint) -> None:
    """Move the torn and the diverged saves after `chosen` to the trash, and let the pointers name it."""
    # Lightning saves to a new version each time, and the latest may hold nothing but a torn save.
    for one in [survey] if survey.run.path == setup.paths[0] else _surveys(setup):
        unsound = _newer_unsound(one, chosen, survey.run.locate(chosen.path))
        moved = {name for name, (each, why) in unsound.items() if _to_trash(one, each, why)}
        if one.run.path == survey.run.path:
            repoint(one.run, chosen, moved)
