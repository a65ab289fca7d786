"""Opens the inputs of an average, and finds each tensor of the newest in all the others."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

from msgspec import Struct

from ckptd import formats
from ckptd.averaging.requests import ChecksumError
from ckptd.averaging.values import are_equal
from ckptd.formats.common.dtypes import FLOATS, REAL_PART
from ckptd.formats.common.limits import ChangedError
from ckptd.formats.common.names import is_under, part_of_a_model, plain_names
from ckptd.formats.common.tensors import Tensor
from ckptd.formats.joined import JoinedSource
from ckptd.formats.protocol import MixedSource, TensorSource
from ckptd.formats.samples import Relation, compare, sample_of
from ckptd.model.errors import CkptdError, DamagedError, UnsupportedError, UsageError
from ckptd.model.text import listed, printable
from ckptd.system.collector import collector_paused
from ckptd.system.processes import allow_open_files


class AccumulatorError(DamagedError):
    """A running average's state is damaged, so the average has to start afresh."""


class Input(Struct, frozen=True):
    path: Path
    tensors: Mapping[str, Tensor]
    # Only an accumulator has these. They stand for its inputs' tensors that have no mean, by plain name.
    digests: Mapping[str, str] | None = None

    @property
    def is_mean(self) -> bool:
        """It is an accumulator, which holds only floats."""
        return self.digests is not None

    @property
    def label(self) -> str:
        return printable(self.path)


def open_source(
    path: Path, weights_key: Sequence[str], stack: ExitStack, like: TensorSource | None = None
) -> TensorSource:
    """Open a checkpoint that must hold tensors. Errors name it."""
    allow_open_files()
    try:
        source = formats.open_source(path, weights_key, stack, like)
        if not source.tensors:
            raise UnsupportedError("it holds no model's tensors")
        if problem := part_of_a_model(source.tensors):
            raise UnsupportedError(problem)
        # The output gets new checksums, which would hide damage for good. The engine checks the rest.
        source.verify(False)
        for each in source.replicas if isinstance(source, JoinedSource) else ():
            if not are_equal(each.first[1], each.second[1]):
                raise UnsupportedError(
                    f"{each.second[0].name} and {each.first[0].name} differ in {each.name!r}, "
                    "so they are not replicas of one save"
                )
    except ChangedError:
        raise
    except (DamagedError, UnsupportedError) as error:
        kind = DamagedError if isinstance(error, DamagedError) else UnsupportedError
        raise kind(f"cannot read {printable(path)}: {printable(error)}") from error
    return source


def tensors_of(source: TensorSource) -> tuple[dict[str, Tensor], list[str]]:
    """Every tensor that is not training state, and the names of those that are."""
    rest = source.rest() if isinstance(source, MixedSource) else dict.fromkeys(source.optimizer_tensors())
    kept = {**source.tensors, **{name: tensor for name, tensor in rest.items() if tensor}}
    return kept, [name for name in rest if name not in kept]


def require_keys(path: Path, weights_key: Sequence[str]) -> None:
    """Formats pass over a key that matches nothing, since a watch's key may cover files that lack it."""
    # A key may have chosen this file or directory among those of a checkpoint, as "actor" does for verl.
    if not (keys := [key for key in weights_key if not str(path).endswith(f"/{key}")]):
        return
    with ExitStack() as stack:
        chosen = open_source(path, weights_key, stack).tensors
        if absent := [key for key in keys if not any(is_under(name, [key]) for name in chosen)]:
            names = tensors_of(open_source(path, (), stack))[0]
            ends = ((name, end) for name in names for end in enumerate(re.finditer(r"[/.]|$", name)))
            outermost_first = sorted({(depth, name[: end.start()]) for name, (depth, end) in ends})
            raise UsageError(
                f"{printable(path)} has no weights under {absent[0]!r}. "
                f"Its keys are {printable(listed([key for _, key in outermost_first], 20))}"
            )


@collector_paused()
def open_inputs(
    paths: Sequence[Path], weights_key: Sequence[str], stack: ExitStack
) -> tuple[list[Input], TensorSource]:
    """The inputs, and the source of the last. The rest of an older input's structure is let go."""
    newest = open_source(paths[-1], weights_key, stack)
    older = [Input(path, open_source(path, weights_key, stack, newest).tensors) for path in paths[:-1]]
    return [*older, Input(paths[-1], newest.tensors)], newest


@contextmanager
def naming_damage(inputs: Sequence[Input]) -> Iterator[None]:
    """Say which tensor of which input it was whose checksum failed. One that is no weight is the newest's."""
    try:
        yield
    except ChecksumError as error:
        holders = (
            (each, f"the tensor {name!r}")
            for each in inputs
            for name, tensor in each.tensors.items()
            if tensor is error.tensor
        )
        holder, what = next(holders, (inputs[-1], "a tensor"))
        raise _damaged(holder, f"the checksum of {what} does not match") from None


@contextmanager
def naming(holder: Input) -> Iterator[None]:
    """Say which input it was in which damage was found."""
    try:
        yield
    except ChangedError:
        raise
    except DamagedError as error:
        raise _damaged(holder, str(error)) from None


def _damaged(holder: Input, problem: str) -> DamagedError:
    return (AccumulatorError if holder.is_mean else DamagedError)(f"{holder.label} is damaged: {problem}")


def unrelated(inputs: Sequence[Input]) -> str:
    """A warning that names the first two neighbours that share no starting point, if there are any."""
    samples = ((each, sample_of(each.tensors)) for each in inputs)
    for (first, ours), (second, theirs) in pairwise(samples):
        if compare(ours, theirs) is Relation.UNRELATED:
            return (
                f"the average is unlikely to work: the weights of {first.label} and {second.label} are "
                "unrelated, as those of different seeds are. Only models that were trained from one "
                "starting point average well"
            )
    return ""


def match(
    newest: Input, others: Sequence[Input], optional: Collection[str], same: Collection[str]
) -> dict[str, list[Tensor]]:
    """For each float of `newest` that is to be averaged, its counterpart in each of the others, and itself.

    A tensor that is `optional` need not match. One that must be the `same` is not averaged.
    """
    aligned = [(other, align(newest, other)) for other in others]
    for other, tensors in aligned:
        for name in sorted(tensors.keys() - newest.tensors.keys()):
            if tensors[name].kind != "extra":
                raise _mismatch(other, newest, f"only the first has the tensor {name!r}")
    matches = {}
    for name, tensor in newest.tensors.items():
        is_averaged = tensor.dtype in FLOATS and name not in same
        parts = []
        for other, tensors in aligned:
            if other.is_mean and not is_averaged:
                continue
            if not (problem := _problem(tensor, tensors.get(name))):
                parts.append(tensors[name])
            elif tensor.kind != "extra" and name not in optional:
                raise _mismatch(other, newest, f"the tensor {name!r} {problem}")
        if is_averaged and len(parts) == len(others):
            matches[name] = [*parts, tensor]
    return matches


def align(newest: Input, other: Input) -> Mapping[str, Tensor]:
    """The other's tensors, under the newest's names where it has them."""
    if other.tensors.keys() == newest.tensors.keys():
        return other.tensors
    spelling = {plain: name for name, plain in plain_names(newest.tensors).items()}
    return {
        spelling.get(plain, name): other.tensors[name] for name, plain in plain_names(other.tensors).items()
    }


def _mismatch(older: Input, newest: Input, problem: str) -> CkptdError:
    return CkptdError(
        f"{older.label} does not match {newest.label}: {problem}. "
        "Average only checkpoints of one model, or pick the model with weights_key"
    )


def _problem(tensor: Tensor, part: Tensor | None) -> str:
    """How `part` fails to stand for `tensor`, said of the older input first."""
    if part is None:
        return "is only in the second"
    if part.shape != tensor.shape:
        return f"has shape {list(part.shape)} in the first and {list(tensor.shape)} in the second"
    if part.dtype != tensor.dtype and _kind(part) != _kind(tensor):
        return f"is {part.dtype} in the first and {tensor.dtype} in the second"
    if part.encoding != tensor.encoding:
        return "is stored conjugated or negated in only one of them"
    return ""


def _kind(tensor: Tensor) -> tuple[bool, bool]:
    return tensor.dtype in FLOATS, tensor.dtype in REAL_PART
