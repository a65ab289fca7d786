"""Reads the structure of one entry: whether it is whole, where its weights are, and who wrote it."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ckptd import formats
from ckptd.discovery.layout import inner_families, may_be_slashed
from ckptd.discovery.series.entries import Entry, Kind
from ckptd.discovery.trainers import TRAINERS
from ckptd.discovery.trainers.base import InspectedSave, Notes, Trainer
from ckptd.formats import Inspection
from ckptd.formats.common.files import InputFile
from ckptd.formats.orbax import ORBAX_RECORD
from ckptd.formats.ranks import has_rank_file
from ckptd.model.errors import DamagedError
from ckptd.model.run import File, State, stamp_of
from ckptd.model.text import listed
from ckptd.model.vocabulary import TENSOR_SUFFIXES, holds_checkpoints, may_hold_tensors, names_resume_state
from ckptd.scores.clues import Clues
from ckptd.scores.own import field_counters, parse_scores_in_name

SAMPLES = 8
SAMPLE_BYTES = 4096
# Of a directory with more files than this, the largest are inspected and sampled.
MAX_FILES_READ = 64
UNKNOWN = "unknown"


class Reading(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What reading an entry gave. It holds as long as the entry's files are unchanged."""

    inspection: Inspection
    stamp: str
    mtime_ns: int
    # Where the weights are below a directory. Empty for the entry itself.
    inner: str = ""
    # Further directories of weights below it.
    other_models: tuple[str, ...] = ()
    # `stamp` is of the files of weights. This is of all of a directory's files.
    stamp_of_all: str = ""
    fingerprint: str = ""
    trainer: str = ""
    notes: Notes = Notes()
    name_scores: dict[str, float] = {}
    # The "step" and the "epoch" that it stores.
    counters: dict[str, int] = {}


def unreadable(problem: str, files: Sequence[File] = ()) -> Reading:
    return _bare(Inspection(format=UNKNOWN, state=State.UNREADABLE, problem=problem), files)


def _bare(inspection: Inspection, files: Sequence[File]) -> Reading:
    mtime_ns = max((file.mtime_ns for file in files), default=0)
    return Reading(inspection=inspection, stamp=stamp_of(files), mtime_ns=mtime_ns)


def read_entry(run: Path, entry: Entry, files: Sequence[File], weights_key: Sequence[str]) -> Reading:
    """Raises only `OSError`. A format of `UNKNOWN` that is complete means that no format claimed it."""
    path, weights = run / entry.path, list(files)
    models: list[str] = []
    names: set[str] = set()

    def locate(relative: str) -> Path:
        return path if relative == entry.path else run / relative

    if entry.listing is not None:
        names = {*entry.listing.files, *entry.listing.directories}
        inspection, models, weights = _inspect_directory(run, entry, files, weights_key)
    elif entry.kind is Kind.BUNDLE:
        weights = [file for file in files if not file.path.endswith(".meta")]
        if index := [file for file in files if file.path.endswith(".index")]:
            inspection = _inspect_file(run / index[0].path, index, weights_key)
        else:
            inspection = Inspection(format="tensorflow", state=State.INCOMPLETE, problem="it has no .index")
    else:
        inspection = _inspect_file(path, weights, weights_key)

    inspected = InspectedSave(path, entry.name.rpartition("/")[2], inspection, names)
    trainer = next((each for each in TRAINERS if each.wrote(inspected)), None)
    notes = Notes()
    if trainer and inspection.state is State.COMPLETE:
        notes, inspection = _as_its_trainer_reads_it(trainer, inspected, inspection)

    inner = [file.path.removeprefix(entry.path) for file in files] if entry.listing else []
    if inner and all(names_resume_state(name) and "model" not in name for name in inner):
        # It is laid out as its trainer's saves are, and holds only a data loader's state or the like.
        inspection = replace(inspection, has_weights=False)
    stored = field_counters(Clues(fields=inspection.fields)) if inspection.has_weights else {}
    # Thousands of readings are held at once, so each drops what nothing will ask for again.
    inspection = replace(inspection, texts={}, keys=(), weight_files=())
    if notes.own_scores is not None or not inspection.has_weights:
        inspection = replace(inspection, fields={}, histories={})
    weights = weights or list(files)
    return replace(
        _bare(inspection, weights),
        inner=models[0] if models else "",
        other_models=tuple(models[1:]),
        stamp_of_all=stamp_of(files) if entry.listing else "",
        fingerprint=_fingerprint(locate, weights) if inspection.state is State.COMPLETE else "",
        trainer=trainer.name if trainer else "",
        notes=notes,
        counters={unit: number for unit, number in stored.items() if ":" not in unit and number >= 0},
        name_scores={} if notes.stale_name else parse_scores_in_name(_chosen_name(entry)),
    )


def _as_its_trainer_reads_it(
    trainer: Trainer, save: InspectedSave, inspection: Inspection
) -> tuple[Notes, Inspection]:
    notes = Notes()
    try:
        notes = trainer.notes(save)
    except DamagedError as error:
        inspection = replace(inspection, state=State.INCOMPLETE, problem=str(error))
    if trainer.not_averaged and not inspection.has_weights:
        inspection = replace(
            inspection, has_weights=inspection.has_tensors, not_averaged=trainer.not_averaged
        )
    return notes, inspection


def _chosen_name(entry: Entry) -> str:
    *parents, name = entry.name.split("/")
    return f"{parents[-1]}/{name}" if parents and may_be_slashed(parents[-1]) else name


def _inspect_file(path: Path, files: Sequence[File], weights_key: Sequence[str]) -> Inspection:
    if not any(file.size for file in files):
        return Inspection(format=UNKNOWN, state=State.INCOMPLETE, problem="it is empty")
    return formats.inspect(path, weights_key) or Inspection(format=UNKNOWN)


def _largest(files: Sequence[File]) -> list[File]:
    return sorted(files, key=lambda file: (-file.size, file.path))[:MAX_FILES_READ]


def _parts_of(
    files: Sequence[File], inside: Callable[[File], str]
) -> tuple[dict[str, list[File]], set[str], list[str]]:
    """The files of each part, the parts that are directories, and those of them that are Orbax's."""
    # Each part is a file, or a directory of ranks' files, none of which can be read alone.
    shared = {
        inside(file).rpartition("/")[0]
        for file in files
        if has_rank_file([inside(file).rpartition("/")[2]], "dcp", "verl", "zero-3")
    }
    # Orbax's directories are one part each, with all that lies below them.
    trees = sorted(
        inside(file).removesuffix(ORBAX_RECORD) for file in files if file.path.endswith(f"/{ORBAX_RECORD}")
    )[:MAX_FILES_READ]
    shared |= {tree[:-1] for tree in trees}
    parts: defaultdict[str, list[File]] = defaultdict(list)
    for file in files:
        directory, _, name = inside(file).rpartition("/")
        directory = next((tree[:-1] for tree in trees if inside(file).startswith(tree)), directory)
        if directory in shared or may_hold_tensors(name):
            parts[directory if directory in shared else inside(file)].append(file)
    return parts, shared, trees


def _inspect_directory(
    run: Path, entry: Entry, files: Sequence[File], weights_key: Sequence[str]
) -> tuple[Inspection, list[str], list[File]]:
    """The verdict on all of it, where its model and further directories of weights are, and their files."""

    def inside(file: File) -> str:
        return file.path[len(entry.path) + 1 :]

    if whole := formats.inspect(run / entry.path, weights_key):
        holders = set(whole.weight_files)
        return whole, [], [file for file in files if inside(file) in holders]
    parts, shared, trees = _parts_of(files, inside)
    largest = sorted(parts, key=lambda name: (-sum(file.size for file in parts[name]), name))[:MAX_FILES_READ]
    found = {name: _inspect_file(run / entry.path / name, parts[name], weights_key) for name in largest}
    models = [name for name in found if found[name].has_weights]
    weights = [
        file
        for name in models
        for file in parts[name]
        if name not in shared
        or f"{name}/" in trees
        or file.path.rpartition("/")[2] in found[name].weight_files
        or has_rank_file([file.path.rpartition("/")[2]], "zero-3")
    ]
    for name, inspection in found.items():
        is_marker = inspection.format == UNKNOWN and not name.endswith(TENSOR_SUFFIXES) and name not in shared
        if inspection.state is not State.COMPLETE and not is_marker:
            return (
                replace(inspection, problem=f"{name}: {inspection.problem}", has_weights=bool(models)),
                [],
                weights,
            )
    if not models:
        tensors = [file for name in found if found[name].has_tensors for file in parts[name]]
        return Inspection(format=UNKNOWN, has_tensors=bool(tensors)), [], tensors
    optimizers = _optimizer_files(found, models)
    directories = [name for name in models if name in shared]
    # verl saves a copy of the adapter beside the ranks' files, which hold it too.
    models = [name for name in models if name.rpartition("/lora_adapter/")[0] not in directories]
    models = [name for name in models if name in weights_key] or models
    inspection = replace(found[models[0]], optimizer_files=tuple(sorted(optimizers)))
    # No trainer would resume from an average of one part, so a model that can be served is of more use.
    if models[0] in shared and inspection.output == "native":
        inspection = replace(inspection, output="either")
    if len(models) > 1:
        inspection = _with_several_models(
            inspection, {name: found[name] for name in models}, list(map(inside, files))
        )
    return inspection, [models[0], *(name for name in directories if name != models[0])], weights


def _optimizer_files(found: dict[str, Inspection], models: list[str]) -> list[str]:
    optimizers = [name for name in found if found[name].has_optimizer and name not in models]
    optimizers += (f"{name}/{inner}" for name in models for inner in found[name].optimizer_files)
    # Beside weights that cannot be read, an optimizer's files may hold the only whole copy of them.
    if any(found[name].not_averaged for name in models):
        return []
    return optimizers


def _with_several_models(
    inspection: Inspection, models: dict[str, Inspection], files: list[str]
) -> Inspection:
    names = sorted(models)
    problem = (
        f"its weights are in several files ({listed(names, 3)}): average each with `ckptd average`, "
        "or name one in weights_key"
    )
    # Which file is the largest may change from save to save, so its tensors' names tell nothing.
    inspection = replace(inspection, not_averaged=inspection.not_averaged or problem, digests=(0, 0))
    top = [Path(name).name for name in names if all(map(holds_checkpoints, Path(name).parts[:-1]))]
    below = inner_families({name.rpartition("/")[2] for name in names if "/" in name})
    families = (*inner_families(top), *(each for each in below if each.says_progress))
    numbered = any(len(family.members) > 1 for family in families)
    # Shards hold different tensors, and saves hold the same.
    are_shards = len({each.digests[0] for each in models.values()} - {0}) == len(models)
    if numbered and not are_shards and not has_rank_file(files):
        problem = f"{listed(top or names, 3)} may be several saves or parts of one"
        inspection = replace(inspection, state=State.UNREADABLE, problem=problem)
    return inspection


def _fingerprint(locate: Callable[[str], Path], files: Sequence[File]) -> str:
    total = hashlib.blake2b(ascii(sorted(file.size for file in files)).encode(), digest_size=10)
    for file in _largest(files):
        stride = max(SAMPLE_BYTES, (file.size - SAMPLE_BYTES) // (SAMPLES - 1))
        with InputFile(locate(file.path)) as opened:
            for offset in range(0, file.size, stride):
                total.update(os.pread(opened.fd, SAMPLE_BYTES, offset))
    return total.hexdigest()
