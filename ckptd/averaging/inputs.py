"""Opens the inputs of an average, and finds each tensor of the newest in all the others."""

import resource
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from ckptd import formats
from ckptd.averaging.pieces import ChecksumError
from ckptd.formats.dtypes import FLOATS, REAL_PART
from ckptd.formats.files import BLOCK
from ckptd.formats.limits import ChangedError
from ckptd.formats.names import part_of_a_model, plain_names
from ckptd.formats.protocol import TensorSource
from ckptd.formats.tensors import Tensor
from ckptd.model.errors import CkptdError, DamagedError, UnsupportedError
from ckptd.model.text import printable


class Input(Struct, frozen=True):
    path: Path
    tensors: Mapping[str, Tensor]

    @property
    def label(self) -> str:
        return printable(self.path)


def open_source(path: Path, weights_key: Sequence[str], stack: ExitStack) -> TensorSource:
    """Open a checkpoint that must hold tensors. Errors name it."""
    _allow_open_files()
    try:
        source = formats.open_source(path, weights_key, stack)
        if not source.tensors:
            raise UnsupportedError("it holds no model's tensors")
        if problem := part_of_a_model(source.tensors):
            raise UnsupportedError(problem)
        # The output gets new checksums, which would hide damage for good. The engine checks the rest.
        source.verify(False)
    except ChangedError:
        raise
    except (DamagedError, UnsupportedError) as error:
        kind = DamagedError if isinstance(error, DamagedError) else UnsupportedError
        raise kind(f"cannot read {printable(path)}: {printable(error)}") from error
    return source


def open_input(path: Path, weights_key: Sequence[str], stack: ExitStack) -> Input:
    """Only the tensors: the rest of an older input's structure is not needed, and is let go."""
    return Input(path, open_source(path, weights_key, stack).tensors)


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
        raise DamagedError(f"{holder.label} is damaged: the checksum of {what} does not match") from None


def _allow_open_files() -> None:
    """Every shard of every input is open at once, which can pass the usual soft limit of 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def match(newest: Input, others: Sequence[Input]) -> dict[Tensor, list[Tensor]]:
    """For each tensor of `newest` that is to be averaged, its counterpart in each of the others."""
    aligned = [(other, _align(newest, other)) for other in others]
    matches: dict[Tensor, list[Tensor]] = {}
    for name, tensor in newest.tensors.items():
        parts = [tensors.get(name) for _, tensors in aligned]
        problems = (_problem(tensor, part) for part in parts)
        for (other, _), problem in zip(aligned, problems, strict=True):
            if problem and tensor.kind == "extra":
                break
            if problem:
                raise CkptdError(
                    f"{other.label} does not match {newest.label}: the tensor {name!r} {problem}. "
                    "Average only checkpoints of one model, or pick the model with weights_key"
                )
        else:
            if tensor.dtype in FLOATS and tensor.kind != "fixed" and tensor not in matches:
                matches[tensor] = [part.arranged(tensor.order) for part in parts if part]
    return matches


def _align(newest: Input, other: Input) -> Mapping[str, Tensor]:
    """The other's tensors under the newest's names."""
    if other.tensors.keys() == newest.tensors.keys():
        return other.tensors
    spelling = {plain: name for name, plain in plain_names(newest.tensors).items()}
    aligned = {}
    for name, plain in plain_names(other.tensors).items():
        if plain in spelling:
            aligned[spelling[plain]] = other.tensors[name]
        elif other.tensors[name].kind != "extra":
            raise CkptdError(
                f"{other.label} does not match {newest.label}: only the first has the tensor {name!r}. "
                "Average only checkpoints of one model, or pick the model with weights_key"
            )
    return aligned


def _problem(tensor: Tensor, part: Tensor | None) -> str:
    """How `part` fails to stand for `tensor`, said of the older input first."""
    if part is None:
        return "is only in the second"
    if tensor.kind == "fixed" or part.kind == "fixed":
        alike = (part.dtype, part.shape, part.encoding) == (tensor.dtype, tensor.shape, tensor.encoding)
        if alike and _same_bytes(tensor, part.arranged(tensor.order)):
            return ""
        return "differs, and has no mean because it is quantized or lays out a sparse tensor"
    if part.shape != tensor.shape:
        return f"has shape {list(part.shape)} in the first and {list(tensor.shape)} in the second"
    if part.dtype != tensor.dtype and _kind(part) != _kind(tensor):
        return f"is {part.dtype} in the first and {tensor.dtype} in the second"
    if part.encoding != tensor.encoding:
        return "is stored conjugated or negated in only one of them"
    return ""


def _kind(tensor: Tensor) -> tuple[bool, bool]:
    return tensor.dtype in FLOATS, tensor.dtype in REAL_PART


def _same_bytes(first: Tensor, second: Tensor) -> bool:
    size = first.nbytes
    step = max(size, 1) if "whole" in (first.access, second.access) else BLOCK
    for start in range(0, size, step):
        ours, theirs = bytearray(min(step, size - start)), bytearray(min(step, size - start))
        first.read(start, memoryview(ours))
        second.read(start, memoryview(theirs))
        if ours != theirs:
            return False
    return True
