"""DeepSpeed's saves. Under ZeRO the weights are float32 partitions, in the optimizer's file of each rank."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ckptd.formats.common.dtypes import ITEM_SIZE
from ckptd.formats.common.inert import InertObject
from ckptd.formats.common.limits import CutShortError
from ckptd.formats.common.logical import chained
from ckptd.formats.common.names import digests
from ckptd.formats.common.tensors import Shape, Tensor
from ckptd.formats.joined import (
    JoinedSource,
    RankFile,
    counters_of,
    known_layout,
    not_averaged,
    require_one_save,
    require_whole,
)
from ckptd.formats.protocol import Inspection, Probe, SlimFile
from ckptd.formats.pytorch.views import is_tensor
from ckptd.formats.ranks import has_rank_file
from ckptd.model.errors import UnsupportedError

NAME = "deepspeed"

_DATA_PARALLEL = re.compile(
    r"(?:(?:bf16_)?zero_pp_rank_(?P<rank>\d+)_)?mp_rank_00_(?P<kind>model|optim)_states\.pt"
)


def _directory(path: Path, entries: frozenset[str]) -> Path | None:
    """Where the ranks' files are. Transformers, Accelerate and Lightning keep them one level down."""
    if has_rank_file(entries, "deepspeed"):
        return path
    if "trainer_state.json" in entries:
        tags = [name for name in entries if re.fullmatch(r"global_step\d+", name)]
    else:
        tags = ["checkpoint" if path.suffix == ".ckpt" else "pytorch_model"]
    if len(tags) == 1 and tags[0] in entries and (inner := path / tags[0]).is_dir():
        return inner if has_rank_file(os.listdir(inner), "deepspeed") else None
    return None


def claims(probe: Probe) -> bool:
    return probe.entries is not None and _directory(probe.path, probe.entries) is not None


def _rank_files(path: Path) -> list[Path]:
    directory = _directory(path, frozenset(os.listdir(path))) or path
    return [directory / name for name in sorted(os.listdir(directory)) if has_rank_file([name], "deepspeed")]


def optimizer_files(path: Path) -> list[Path]:
    return [file for file in _rank_files(path) if file.name.endswith("optim_states.pt")]


class _Save:
    """One save's files by rank, and what the first rank's say. Raises `CutShortError` if one is missing."""

    def __init__(self, files: Sequence[Path], stack: ExitStack) -> None:
        models, optimizers = _by_rank(files, "model"), _by_rank(files, "optim")
        self.first = RankFile(_all_ranks(models, "model", 1)[0], stack)
        if (parts := self.first.tree.get("mp_world_size") or 1) > 1:
            raise not_averaged(
                f"{self.first.path.name} is one of {parts} tensor-parallel parts, which ckptd cannot join"
            )
        self.shapes = _trained_shapes(self.first.tree)
        self.is_stage_3 = models[0].name.startswith("zero_pp")
        self.optimizers: list[Path] = []
        if optimizers:
            with ExitStack() as own:
                counts = RankFile(optimizers[min(optimizers)], own).tree["optimizer_state_dict"][
                    "partition_count"
                ]
            self.optimizers = _all_ranks(optimizers, "optim", max(counts) if type(counts) is list else counts)
        elif self.is_stage_3:
            raise CutShortError("it has no optim_states files, which under ZeRO-3 hold the weights")
        self.models = _all_ranks(models, "model", len(self.optimizers) if self.is_stage_3 else 1)
        self.module = {
            name: each for name, each in (self.first.tree["module"] or {}).items() if is_tensor(each)
        }
        self.frozen = {
            name: _shape(size) for name, size in (self.first.tree.get("frozen_param_shapes") or {}).items()
        }

    def weights(self) -> dict[str, Tensor]:
        """The type and the shape of each. Under ZeRO-3 the module's own tensors are empty."""
        trained = {name: shape for group in self.shapes for name, shape in group.items() if self.optimizers}
        described = {name: Tensor(dtype="float32", shape=shape) for name, shape in trained.items()}
        shared = self.first.tree.get("shared_params") or {}
        # Without ZeRO, only their common storage shows that two names are shared.
        rest = (name for name in reversed(self.module) if name not in trained and name not in shared)
        for own, name in {self.first.tensor(self.module[name]): name for name in rest}.items():
            described[name] = Tensor(dtype=own.dtype, shape=self.frozen.get(name, own.shape))
        return described


def inspect(path: Path, weights_key: Sequence[str]) -> Inspection:
    """Only the first rank's pickles are read, since there may be thousands."""
    files, optimizers = _rank_files(path), optimizer_files(path)
    require_whole(files)
    # Stored stamps are of all the files, unless these lie in another trainer's save.
    models = [file for file in files if file.parent != path and file not in optimizers]
    found = Inspection(
        format=NAME,
        has_weights=True,
        has_tensors=True,
        has_optimizer=bool(optimizers),
        output="export",
        weight_files=tuple(str(file.relative_to(path)) for file in models),
    )
    try:
        with ExitStack() as stack, known_layout():
            save = _Save(files, stack)
            weights, is_inside = save.weights(), bool(save.first.tree.get("optimizer"))
            return replace(
                found,
                has_optimizer=found.has_optimizer or is_inside,
                weights_bytes=sum(tensor.nbytes for tensor in weights.values()),
                digests=digests({name: tensor.shape for name, tensor in weights.items()}),
                optimizer_files=tuple(
                    str(file.relative_to(path)) for file in optimizers if not save.is_stage_3
                ),
                optimizer_inside=is_inside and not save.is_stage_3,
            )
    except UnsupportedError as error:
        return replace(found, not_averaged=str(error))


def slim(path: Path, out: Path, weights_key: Sequence[str], slim_file: SlimFile) -> list[Path]:
    """Without ZeRO the optimizer's state is in the model's file."""
    file = _by_rank(_rank_files(path), "model")[0]
    (target := out / file.relative_to(path)).parent.mkdir(exist_ok=True)
    slim_file(file, target)
    return [file]


def _by_rank(files: Sequence[Path], kind: str) -> dict[int, Path]:
    ranks: dict[int, Path] = {}
    for file in files:
        if not (match := _DATA_PARALLEL.fullmatch(file.name)):
            raise not_averaged(
                f"{file.name} shows tensor, pipeline or expert parallelism, which ckptd cannot join"
            )
        if match["kind"] == kind and (first := ranks.setdefault(int(match["rank"] or 0), file)) != file:
            raise not_averaged(f"{file.name} and {first.name} are the same rank's")
    return ranks


def _all_ranks(found: Mapping[int, Path], kind: str, ranks: int) -> list[Path]:
    """The files of the first so many ranks. Those of an earlier save by more ranks may lie beside them."""
    if (missing := next((rank for rank in range(ranks) if rank not in found), None)) is not None:
        count = f": it has those of {len(found)} ranks, and was saved by {ranks}" * (ranks > 1)
        raise CutShortError(f"the {kind}_states file of rank {missing} is missing{count}")
    return [found[rank] for rank in range(ranks)]


def _shape(size: Any) -> Shape:
    return tuple(map(int, size.args[0] if type(size) is InertObject else size))


def _trained_shapes(model: Any) -> list[dict[str, Shape]]:
    """For each of the optimizer's groups, its parameters in the order in which they are flattened."""
    if "buffer_names" not in model or model.get("autoep_layers") or model.get("ds_autoep_layers"):
        raise not_averaged("its model's file is not that of plain data parallelism")
    return [{name: _shape(size) for name, size in group.items()} for group in model.get("param_shapes") or ()]


def open_source(path: Path, weights_key: Sequence[str], stack: ExitStack) -> JoinedSource:
    with known_layout():
        save = _Save(_rank_files(path), stack)
        optimizers = [RankFile(file, stack) for file in save.optimizers]
        require_one_save(optimizers, list(map(_optimizer_facts, optimizers)))
        joined = _masters(save.shapes, optimizers, save.is_stage_3) if optimizers else {}
        models = [save.first, *(RankFile(file, stack) for file in save.models[1:] if save.frozen)]
        require_one_save(models, [counters_of(model.tree) for model in models])
        for name, shape in save.frozen.items():
            parts = [model.tensor(model.tree["frozen_param_fragments"][name]) for model in models]
            joined[name] = _cut(name, parts, shape, 0)
        shared, buffers = save.first.tree.get("shared_params") or {}, set(save.first.tree["buffer_names"])
        joined |= {name: joined[original] for name, original in shared.items() if original in joined}
        # The module's own tensors give the order, the buffers, and without ZeRO the weights.
        tensors = {name: joined.get(name) or save.first.tensor(each) for name, each in save.module.items()}
        for name in (name for name in tensors if save.is_stage_3 and name not in joined):
            if name not in buffers and tensors[name].shape == (0,):
                raise not_averaged(f"no rank saved {name!r}, which is neither frozen nor in the optimizer")
        tensors |= {name: tensors[original] for name, original in shared.items() if original in tensors}
        # From stage 2 on, DeepSpeed lists the frozen parameters unless it was told to exclude them.
        is_unlisted = save.first.tree.get("frozen_param_shapes", {}) is None
        stage = optimizers[0].tree["optimizer_state_dict"].get("zero_stage") if optimizers else 0
        stage = stage.args[0] if type(stage) is InertObject else stage
    source = JoinedSource(tensors | joined, stack, [*models, *optimizers])
    source.may_lack_frozen, source.lacks_frozen = is_unlisted, is_unlisted and stage in (2, 3)
    return source


def _optimizer_facts(file: RankFile) -> dict[str, object]:
    """What the ranks of one save have in common. An Adam of torch's keeps its step in a tensor."""
    state = file.tree["optimizer_state_dict"]
    facts = {"number of ranks": state["partition_count"]}
    inner = state.get("base_optimizer_state") or state.get("optimizer_state_dict")
    holders = (
        [*inner.get("state", {}).values(), *inner.get("param_groups", ())] if isinstance(inner, dict) else []
    )
    for step in [each["step"] for each in holders if "step" in each][:1]:
        facts["step"] = file.number(step)
    return facts


def _masters(
    shapes: Sequence[dict[str, Shape]], files: Sequence[RankFile], is_stage_3: bool
) -> dict[str, Tensor]:
    states, ranks = [file.tree["optimizer_state_dict"] for file in files], len(files)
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
