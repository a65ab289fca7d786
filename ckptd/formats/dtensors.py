"""A directory with one file of DTensors for each rank, as verl and other loops save a model under FSDP2."""

import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ckptd.formats.common.dtypes import ITEM_SIZE
from ckptd.formats.common.files import InputFile
from ckptd.formats.common.inert import Global, InertObject
from ckptd.formats.common.limits import CutShortError
from ckptd.formats.common.logical import Tile, tiled
from ckptd.formats.common.names import digests, suggest_roles
from ckptd.formats.common.tensors import Shape, Tensor
from ckptd.formats.joined import (
    JoinedSource,
    RankFile,
    Replica,
    counters_of,
    known_layout,
    not_averaged,
    replicas_among,
    require_one_save,
    require_whole,
)
from ckptd.formats.protocol import Inspection, Probe
from ckptd.formats.pytorch.index import TensorIndex
from ckptd.formats.pytorch.views import is_tensor
from ckptd.formats.ranks import has_rank_file
from ckptd.model.errors import CkptdError, UnsupportedError

NAME = "dtensors"

_RANK_FILE = re.compile(r"(.*rank[-_]?)(\d{1,6})((?:\D.*)?\.(?:pt|pth|bin))", re.DOTALL)
_WORLD_SIZE = re.compile(r"world_size_(\d{1,6})_")
# A pickle names the class with its first DTensor.
_HEAD_BYTES = 1 << 16

# The names of the files that differ only in the rank, by rank.
_Family = dict[int, str]


def _families(entries: Iterable[str]) -> list[_Family]:
    families: dict[tuple[str, str], _Family] = {}
    for match in filter(None, map(_RANK_FILE.fullmatch, sorted(entries))):
        families.setdefault((match[1], match[3]), {})[int(match[2])] = match[0]
    return list(families.values())


def _is_optimizer(family: _Family) -> bool:
    return "optim" in family[min(family)] and "model" not in family[min(family)]


def _model_family(path: Path, entries: Collection[str]) -> _Family | None:
    """verl's by their name, and others by what they hold. Several such families are several saves."""
    if verl := _families(name for name in entries if has_rank_file([name], "verl")):
        # A step that was saved again by another number of ranks leaves the earlier files in place.
        return max(verl, key=lambda family: (_written(path, family), _stated_ranks(family)))
    others = (family for family in _families(entries) if not _is_optimizer(family))
    found = list(islice((each for each in others if _holds_dtensors(path / each[min(each)])), 2))
    return found[0] if len(found) == 1 else None


def _written(path: Path, family: _Family) -> float:
    return max((path / name).stat().st_mtime for name in family.values())


def _holds_dtensors(path: Path) -> bool:
    if not path.is_file():
        return False
    with InputFile(path, may_change=True) as file:
        return b"\nDTensor\n" in file.read(0, min(file.size, _HEAD_BYTES))


def _stated_ranks(family: _Family) -> int:
    stated = _WORLD_SIZE.search(family[min(family)])
    return int(stated[1]) if stated else 0


def claims(probe: Probe) -> bool:
    return probe.entries is not None and _model_family(probe.path, probe.entries) is not None


def _by_rank(path: Path) -> tuple[list[str], list[str]]:
    """The files of the model, and those of its optimizers, of which there may be none."""
    entries = os.listdir(path)
    model = _model_family(path, entries) or {0: ""}
    if not (ranks := _stated_ranks(model)):
        ranks = _ranks_in_mesh(path / model[min(model)])
        # Files beyond the mesh are an earlier save's if their own mesh is larger, and else another stage's.
        if not (0 < ranks <= max(model) and _ranks_in_mesh(path / model[max(model)]) > ranks):
            ranks = max(ranks, max(model) + 1)
    optimizers = [
        each for each in _families(entries) if _is_optimizer(each) and _stated_ranks(each) in (0, ranks)
    ]
    for family in (model, *optimizers):
        if (rank := next((rank for rank in range(ranks) if rank not in family), None)) is not None:
            owner = "model" if family is model else "optimizer"
            raise CutShortError(f"the {owner}'s file of rank {rank} of {ranks} is missing")
    return [model[rank] for rank in range(ranks)], [
        each[rank] for each in optimizers for rank in range(ranks)
    ]


def _ranks_in_mesh(path: Path) -> int:
    with ExitStack() as stack, suppress(UnsupportedError), known_layout():
        records = _tensor_records(RankFile(path, stack))
        return max(split.ranks for name, record in records if (split := _split_of(name, record)))
    return 0


def inspect(path: Path, weights_key: Sequence[str]) -> Inspection:
    """Only the first rank's pickle is read, since there may be thousands."""
    names, optimizers = _by_rank(path)
    require_whole(path / name for name in (*names, *optimizers))
    shapes: dict[str, Shape] = {}
    size, problem = 0, ""
    try:
        with ExitStack() as stack, known_layout():
            first = RankFile(path / names[0], stack)
            for name, record in _tensor_records(first):
                split, part = _split_of(name, record), first.tensor(record)
                shapes[name] = split.shape if split else part.shape
                size += math.prod(shapes[name]) * ITEM_SIZE[part.dtype]
    except UnsupportedError as error:
        problem = str(error)
    return Inspection(
        format=NAME,
        has_weights=True,
        has_tensors=True,
        has_optimizer=bool(optimizers),
        weights_bytes=size,
        digests=digests(shapes),
        has_roles=suggest_roles(shapes),
        not_averaged=problem,
        output="export",
        weight_files=tuple(names),
        optimizer_files=tuple(optimizers),
    )


def open_source(path: Path, weights_key: Sequence[str], stack: ExitStack) -> JoinedSource:
    _require_one_world(path)
    files, facts = [], []
    saves: dict[str, list[_Saved]] = {}
    first_names: dict[str, str] = {}
    with known_layout():
        for name in _by_rank(path)[0]:
            files.append(file := RankFile(path / name, stack))
            by_part: dict[Tensor, str] = {}
            ranks = 0
            for key, record in _tensor_records(file):
                part, split = file.tensor(record), _split_of(key, record)
                # The first rank shows which names are tied, since a later one's parts may be empty.
                first_names.setdefault(key, by_part.setdefault(part, key))
                saves.setdefault(key, []).append(_Saved(file.path, part, split))
                ranks = max(ranks, split.ranks if split else 0)
            facts.append(counters_of(file.tree) | {"number of ranks": ranks})
            file.forget_tree()
        require_one_save(files, facts)
        replicas: list[Replica] = []
        tensors = {name: _joined(name, parts, len(files), replicas) for name, parts in saves.items()}
    source = JoinedSource({name: tensors[first_names[name]] for name in tensors}, stack, files)
    source.replicas = replicas
    return source


def _require_one_world(path: Path) -> None:
    families = _families(name for name in os.listdir(path) if has_rank_file([name], "verl"))
    families.sort(key=lambda family: -_written(path, family))
    if families[1:] and _written(path, families[0]) == _written(path, families[1]):
        names = " and ".join(family[min(family)] for family in families[:2])
        raise not_averaged(f"{names} are of two saves, and their times do not show which is the later")


def _tensor_records(file: RankFile) -> Iterator[tuple[str, InertObject]]:
    """Whatever else holds tensors is refused, since the model would be exported without them."""
    model = file.tree
    if not any(map(is_tensor, model.values())):
        # The state dict is under a key, beside the optimizer's and the step.
        inner = [
            each for each in model.values() if isinstance(each, dict) and any(map(_is_dtensor, each.values()))
        ]
        if len(inner) > 1:
            raise not_averaged("they hold several models")
        model = inner[0] if inner else model
    for name, record in model.items():
        if is_tensor(record):
            yield name, record
        elif not name.endswith("_extra_state") and TensorIndex({name: record}).weights:
            raise not_averaged(f"{name!r} holds tensors in another form than a DTensor's")


def _is_dtensor(value: Any) -> bool:
    return is_tensor(value) and _split_of("", value) is not None


class _Split:
    """How a DTensor is split, and where in its mesh one rank is."""

    def __init__(self, shape: Shape, spec: dict[str, Any]) -> None:
        self.shape = tuple(map(int, shape))
        self.coordinate = tuple(map(int, spec["mesh"].state["_coordinate_on_dim"]))
        mesh = spec["mesh"].state
        self.ranks = len(mesh.get("_flatten_rank_map") or mesh.get("_flatten_mesh_list") or ())
        self.placements = [(each.name, each.state) for each in spec["placements"]]


def _split_of(name: str, record: InertObject) -> _Split | None:
    match record.args:
        case (_, Global(name="DTensor"), (_, _, shape, *_), dict(state) | (_, dict(state))):
            return _Split(shape if type(shape) is tuple else shape.args[0], state["_spec"].state)
        case (Global(name="_rebuild_wrapper_subclass"), Global(name=kind), *_):
            raise not_averaged(f"{name!r} is a {kind}, and only DTensors are joined")
    return None


class _Saved(NamedTuple):
    """What one rank saved of a tensor. A plain tensor has no split."""

    path: Path
    part: Tensor
    split: _Split | None


def _joined(name: str, saves: Sequence[_Saved], ranks: int, replicas: list[Replica]) -> Tensor:
    if len(saves) != ranks:
        raise not_averaged(f"only {len(saves)} of its {ranks} ranks have {name!r}")
    paths, parts, splits = zip(*saves, strict=True)
    if not any(splits):
        if name.endswith("_flat_param") or any(part.shape != parts[0].shape for part in parts):
            raise not_averaged(f"the parts of {name!r} do not say where they belong")
        replicas += replicas_among(name, ((each.path, ((), each.part)) for each in saves))
        return saves[0].part
    places = [split.coordinate for split in splits]
    try:
        tiles = list(_tiles(name, parts, splits, [max(column) + 1 for column in zip(*places, strict=True)]))
        replicas += replicas_among(name, zip(paths, tiles, strict=True))
        return tiled(name, splits[0].shape, tiles)
    except CkptdError:
        # A part of a larger mesh has each place several times, so this alone is no fault.
        for path, place in zip(paths, places, strict=True):
            if (first := paths[places.index(place)]) != path:
                raise not_averaged(f"{path.name} and {first.name} are the same rank's") from None
        raise


def _tiles(
    name: str, parts: Sequence[Tensor], splits: Sequence[_Split], mesh: Sequence[int]
) -> Iterable[Tile]:
    for rank, (part, split) in enumerate(zip(parts, splits, strict=True)):
        offsets, sizes = [0] * len(split.shape), list(split.shape)
        # Under tensor parallelism FSDP splits last, though its axis of the mesh comes first.
        for at in sorted(range(len(mesh)), key=lambda at: split.placements[at][0] == "_StridedShard"):
            kind, state = split.placements[at]
            if kind == "Replicate":
                continue
            axis = state.get("dim") if kind in ("Shard", "_StridedShard") else None
            later = zip(mesh[at + 1 :], split.placements[at + 1 :], strict=True)
            factor = math.prod(
                size for size, (other, its) in later if other == "Shard" and its["dim"] == axis
            )
            if axis is None or (kind != "Shard" and state.get("split_factor", state.get("sf")) != factor):
                raise not_averaged(f"{name!r} has the placement {kind}, which ckptd cannot join")
            # As in `torch.chunk`, the last parts are the short or empty ones.
            step = -(-sizes[axis] // mesh[at])
            start = min(step * split.coordinate[at], sizes[axis])
            offsets[axis] += start
            sizes[axis] = min(step, sizes[axis] - start)
        if tuple(sizes) != part.shape and (part.nbytes or math.prod(sizes)):
            raise not_averaged(
                f"rank {rank}'s part of {name!r} does not have the shape that its placement gives"
            )
        yield tuple(offsets), part
