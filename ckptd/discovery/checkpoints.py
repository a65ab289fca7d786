"""Makes the record of one checkpoint from a save and its sighting."""

import re
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from ckptd.discovery.assembly import Save
from ckptd.discovery.entries import Kind
from ckptd.discovery.names import without_numbers
from ckptd.discovery.reader import Item
from ckptd.discovery.scores.clues import Clues
from ckptd.discovery.words import TENSOR_SUFFIXES, is_output, names_training_state
from ckptd.model.run import Checkpoint, File, State
from ckptd.model.sighting import Sighting

# A part is usual if half of this many recent saves have it.
RECENT_SAVES = 4
_OPTIMIZER = "optimizer"
_FINISHED = re.compile(r"(?:.*[._])?(?:done|success|completed?|finished)(?:\.txt)?", re.IGNORECASE)


def files_of(save: Save) -> tuple[File, ...]:
    if not save.companions:
        return save.item.files
    return (*save.item.files, *(file for item in save.companions.values() for file in item.files))


def _inside(item: Item, file: File) -> str:
    return file.path[len(item.entry.path) + 1 :]


def _members(item: Item) -> tuple[tuple[str, ...], tuple[File, ...]]:
    """What a removal renames, and the files in that. Plots and logs in a plain directory stay behind."""
    entry, reading = item.entry, item.reading
    if entry.kind is Kind.DIRECTORY and not reading.trainer and reading.inspection.has_weights:
        tops = {file: _inside(item, file).partition("/")[0] for file in item.files}
        weights = reading.inner.partition("/")[0]
        foreign = {top for file, top in tops.items() if is_output(file.path)} - {weights}
        if foreign:
            kept = sorted(set(tops.values()) - foreign, key=lambda top: (top != weights, top))
            files = tuple(file for file, top in tops.items() if top not in foreign)
            return tuple(f"{entry.path}/{top}" for top in kept), files
    return entry.members or (entry.path,), item.files


def _optimizer_entries(item: Item) -> tuple[str, ...]:
    """A directory's own optimizer files. Those of a rank may hold the only full copy of the weights."""
    inspection = item.reading.inspection
    names = () if inspection.not_averaged else inspection.optimizer_files
    return tuple(f"{item.entry.path}/{name}" for name in names if "/" not in name)


def _optimizer_members(save: Save) -> tuple[str, ...]:
    companions = (save.companions or {}).values()
    paths = (item.entry.path for item in companions if item.reading.inspection.has_optimizer)
    return (*_optimizer_entries(save.item), *paths)


def _parts(save: Save) -> set[str]:
    """What a resume would miss: companions, tensors, training state, and a marker of a finished save."""
    item = save.item
    parts = set(save.companions or ())
    if item.entry.kind is not Kind.FILE:
        names = (_inside(item, file) for file in item.files if not is_output(file.path))
        # A number in a name may be the step or count shards, so only how many files are alike is compared.
        alike = Counter(
            without_numbers(name)
            for name in names
            if name.endswith((*TENSOR_SUFFIXES, "meta"))
            or names_training_state(name)
            or _FINISHED.fullmatch(name)
        )
        parts |= {f"{name} {index}" for name, count in alike.items() for index in range(count)}
    if item.reading.inspection.has_optimizer or _optimizer_members(save):
        parts.add(_OPTIMIZER)
    return parts


def not_resumable(saves: Sequence[Save]) -> set[str]:
    """The names of the saves that lack a usual part."""
    if all(save.item.entry.kind is Kind.FILE and not save.companions for save in saves):
        lacking = {save.item.entry.name for save in saves if not save.item.reading.inspection.has_optimizer}
        return lacking if len(lacking) < len(saves) else set()
    parts = {save.item.entry.name: _parts(save) for save in saves}
    recent = [parts[save.item.entry.name] for save in saves if save.state is State.COMPLETE][-RECENT_SAVES:]
    counts = Counter(part for each in recent for part in each)
    usual = {part for part, count in counts.items() if 2 * count >= len(recent)}
    # A trainer may save its optimizer only now and then.
    usual |= {_OPTIMIZER for each in parts.values() if _OPTIMIZER in each}
    return {name for name, each in parts.items() if not usual <= each}


def checkpoint_of(save: Save, sighting: Sighting, *, resumable: bool = True) -> Checkpoint:
    item = save.item
    entry, reading, inspection = item.entry, item.reading, item.reading.inspection
    members, files = _members(item)
    for companion in save.companions.values() if save.companions else ():
        members += companion.entry.members or (companion.entry.path,)
        files += companion.files
    return Checkpoint(
        name=entry.name,
        path=entry.path,
        source=f"{entry.path}/{reading.inner}" if reading.inner else entry.path,
        members=members,
        files=files,
        step=save.step,
        time=sighting.time,
        identity=sighting.identity,
        stamp=reading.stamp,
        ordinal=sighting.ordinal,
        state=save.state,
        problem=save.problem,
        resumable=resumable,
        scores_final=reading.notes.scores_final,
        weights_bytes=inspection.weights_bytes,
        optimizer_members=_optimizer_members(save) if save.companions or entry.listing else (),
        optimizer_inside=inspection.has_optimizer and item.is_one_file and not inspection.not_averaged,
    )


def _clues_of(save: Save) -> Clues:
    reading = save.item.reading
    return Clues(
        row=reading.notes.row,
        name_counters=save.counters,
        name_scores=reading.name_scores,
        own_scores=reading.notes.own_scores,
        maximized=reading.notes.maximized,
        fields=reading.inspection.fields,
        histories=reading.inspection.histories,
    )


class BuiltCheckpoint(Struct, frozen=True, gc=False):
    """The records of a save, and what they were made from."""

    basis: tuple[object, ...]
    checkpoint: Checkpoint
    clues: Clues


def build(
    save: Save, sighting: Sighting, resumable: bool, earlier: BuiltCheckpoint | None
) -> BuiltCheckpoint:
    """Hands back the last scan's records where it can, which in a long series is nearly always."""
    item = save.item
    basis = (
        item.entry.members,
        item.reading,
        files_of(save),
        save.step,
        save.counters,
        save.state,
        save.problem,
        resumable,
        sighting.identity,
        sighting.time,
        sighting.ordinal,
    )
    if earlier is not None and earlier.basis == basis:
        return earlier
    return BuiltCheckpoint(basis, checkpoint_of(save, sighting, resumable=resumable), _clues_of(save))
