"""DeepSpeed's saves. Under ZeRO the weights are float32 partitions, in the optimizer's file of each rank."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ckptd.formats import zips
from ckptd.formats.dtypes import ITEM_SIZE
from ckptd.formats.files import InputFile
from ckptd.formats.inert import InertObject
from ckptd.formats.joined import JoinedSource, RankFile, known_layout, not_averaged
from ckptd.formats.logical import chained
from ckptd.formats.protocol import Inspection, Probe
from ckptd.formats.pytorch.views import is_tensor
from ckptd.formats.ranks import has_rank_file
from ckptd.formats.tensors import Shape, Tensor
from ckptd.model.errors import UnsupportedError

NAME = "deepspeed"

_DATA_PARALLEL = re.compile(
    r"(?:(?:bf16_)?zero_pp_rank_(?P<rank>\d+)_)?mp_rank_00_(?P<kind>model|optim)_states\.pt"
)


def _directory(path: Path, entries: frozenset[str]) -> Path | None:
    """Where the ranks' files are. Transformers and Lightning keep them one level down."""
    if has_rank_file(entries, "deepspeed"):
        return path
    tags = [name for name in entries if re.fullmatch(r"global_step\d+", name)]
    if "trainer_state.json" not in entries:
        tags = ["checkpoint"] * (path.suffix == ".ckpt")
    if (
        len(tags) == 1
        and (path / tags[0]).is_dir()
        and has_rank_file(os.listdir(path / tags[0]), "deepspeed")
    ):
        return path / tags[0]
    return None


def claims(probe: Probe) -> bool:
    return probe.entries is not None and _directory(probe.path, probe.entries) is not None


def _rank_files(path: Path) -> list[Path]:
    directory = _directory(path, frozenset(os.listdir(path))) or path
    return [directory / name for name in sorted(os.listdir(directory)) if has_rank_file([name], "deepspeed")]


def inspect(path: Path, weights_key: Sequence[str]) -> Inspection:
    """Only the first rank's pickle is read, since there may be thousands."""
    files = _rank_files(path)
    for each in files:
        with InputFile(each) as file:
            if file.read(0, len(zips.LOCAL_MAGIC)) == zips.LOCAL_MAGIC:
                zips.ZipReader(file)
    size, problem = 0, ""
    try:
        with ExitStack() as stack, known_layout():
            first = RankFile(_by_rank(files, "model")[0], stack)
            shapes = _trained_shapes(first.tree)
            size = 4 * sum(math.prod(shape) for group in shapes for shape in group.values())
    except UnsupportedError as error:
        problem = str(error)
    models = [file for file in files if file.parent != path and file.name.endswith("model_states.pt")]
    return Inspection(
        format=NAME,
        has_weights=True,
        has_tensors=True,
        has_optimizer=any(file.name.endswith("optim_states.pt") for file in files),
        weights_bytes=size,
        not_averaged=problem,
        weight_files=tuple(str(file.relative_to(path)) for file in models),
    )


def _by_rank(files: Sequence[Path], kind: str) -> list[Path]:
    ranks = {}
    for file in files:
        if not (match := _DATA_PARALLEL.fullmatch(file.name)):
            raise not_averaged(
                f"{file.name} shows tensor, pipeline or expert parallelism, which ckptd cannot join"
            )
        if match["kind"] == kind:
            ranks[int(match["rank"] or 0)] = file
    if missing := set(range(len(ranks) or int(kind == "model"))) - ranks.keys():
        raise not_averaged(f"the {kind}_states file of rank {min(missing)} is missing")
    return [ranks[rank] for rank in range(len(ranks))]


def _shape(size: Any) -> Shape:
    return tuple(map(int, size.args[0] if type(size) is InertObject else size))


def _trained_shapes(model: Any) -> list[dict[str, Shape]]:
    """For each of the optimizer's groups, its parameters in the order in which they are flattened."""
    if "buffer_names" not in model or model.get("autoep_layers") or model.get("ds_autoep_layers"):
        raise not_averaged("its model's file is not that of plain data parallelism")
    return [{name: _shape(size) for name, size in group.items()} for group in model.get("param_shapes") or ()]


def open_source(path: Path, weights_key: Sequence[str], stack: ExitStack) -> JoinedSource:
    files = _rank_files(path)
    with known_layout():
        models = [RankFile(_by_rank(files, "model")[0], stack)]
        optimizers = [RankFile(file, stack) for file in _by_rank(files, "optim")]
        first = models[0].tree
        shapes = _trained_shapes(first)
        is_stage_3 = _by_rank(files, "model")[0].name.startswith("zero_pp")
        joined = _masters(shapes, optimizers, is_stage_3) if optimizers or is_stage_3 else {}
        frozen = first.get("frozen_param_shapes") or {}
        if is_stage_3 and frozen:
            models += [RankFile(file, stack) for file in _by_rank(files, "model")[1:]]
        for name, size in frozen.items():
            parts = [model.tensor(model.tree["frozen_param_fragments"][name]) for model in models]
            joined[name] = _cut(name, parts, _shape(size), 0)
        shared = first.get("shared_params") or {}
        joined |= {name: joined[original] for name, original in shared.items() if original in joined}
        # The module's own tensors give the order, the buffers, and without ZeRO the weights.
        own = {name: record for name, record in (first["module"] or {}).items() if is_tensor(record)}
        tensors = {name: joined.get(name) or models[0].tensor(record) for name, record in own.items()}
        tensors |= {name: tensors[original] for name, original in shared.items() if original in tensors}
    return JoinedSource(tensors | joined, [*models, *optimizers])


def _masters(
    shapes: Sequence[dict[str, Shape]], files: Sequence[RankFile], is_stage_3: bool
) -> dict[str, Tensor]:
    states = [file.tree["optimizer_state_dict"] for file in files]
    counts = states[0]["partition_count"] if states else 1
    ranks = max(counts) if type(counts) is list else counts
    if len(files) != ranks:
        raise not_averaged(f"it has the optim_states files of {len(files)} ranks, and was saved by {ranks}")
    key = "fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"
    flat = [list(map(file.tensor, state[key])) for file, state in zip(files, states, strict=True)]
    masters = {}
    if is_stage_3:
        # Each rank has an equal, padded share of every parameter, and its shares follow each other.
        offset = 0
        for name, shape in (pair for group in shapes for pair in group.items()):
            share = -(-math.prod(shape) // ranks)
            masters[name] = _cut(name, [_cut(name, groups, (share,), offset) for groups in flat], shape, 0)
            offset += share
        _require_used(_count(flat[0]) - offset, 1)
        return masters
    # A group's parameters follow each other, and the ranks have equal shares of the group.
    paddings = states[0].get("param_alignment_paddings") or [[0] * len(group) for group in shapes]
    for parts, group, gaps in zip(zip(*flat, strict=True), shapes, paddings, strict=True):
        offset = 0
        for (name, shape), gap in zip(group.items(), gaps, strict=True):
            masters[name] = _cut(name, parts, shape, offset)
            offset += math.prod(shape) + gap
        _require_used(_count(parts) - offset, 2 * ranks)
    return masters


def _count(parts: Sequence[Tensor]) -> int:
    return sum(part.nbytes // ITEM_SIZE[part.dtype] for part in parts)


def _cut(name: str, parts: Sequence[Tensor], shape: Shape, offset: int) -> Tensor:
    if min(shape, default=0) < 0 or offset < 0 or offset + math.prod(shape) > _count(parts):
        raise not_averaged(f"the ranks' partitions end before {name!r} does")
    return chained(parts, shape, offset)


def _require_used(left_over: int, alignment: int) -> None:
    if left_over >= alignment:
        raise not_averaged(f"the ranks' partitions hold {left_over:,} values that belong to no parameter")
