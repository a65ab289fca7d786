"""What workers ask of the engine. Each writes a new `out`, or fails and leaves none.

The caller stages, syncs and renames. `OSError`, a full disk's included, propagates.
"""

import errno
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from ckptd.averaging import accumulator as accumulators
from ckptd.averaging.engine import Engine, ReportBytes
from ckptd.averaging.inputs import Input, match, naming_damage, open_input, open_source
from ckptd.averaging.schemes import weights_for, weights_of_shares
from ckptd.formats.protocol import Values
from ckptd.formats.tensors import Tensor
from ckptd.model.errors import UsageError
from ckptd.model.run import Contents


def average(
    inputs: Sequence[Path],
    out: Path,
    *,
    weights: Sequence[float] | None = None,
    contents: Contents = "model",
    weights_key: Sequence[str] = (),
    threads: int = 2,
    progress: ReportBytes | None = None,
) -> None:
    """The weighted mean of `inputs`, oldest first, in the format and the structure of the last.

    An input whose weight is zero is not opened, but the last gives its integers and structure all the same.
    """
    *shares, newest_share = weights_for("uniform" if weights is None else weights, len(inputs))
    with _creating(out) as stack:
        used = [(path, share) for path, share in zip(inputs, shares, strict=False) if share]
        older = [open_input(path, weights_key, stack) for path, _ in used]
        source = open_source(inputs[-1], weights_key, stack)
        newest = Input(inputs[-1], source.tensors)
        stack.enter_context(naming_damage([*older, newest]))
        parts = match(newest, older)
        shares = [share for _, share in used]
        if newest_share:
            parts = {tensor: [*others, tensor] for tensor, others in parts.items()}
            shares.append(newest_share)
        _write(partial(source.write, out, contents), parts, shares, threads, progress)


def fold(
    accumulator: Path | None,
    inputs: Sequence[Path],
    shares: Sequence[float],
    out: Path,
    *,
    weights_key: Sequence[str] = (),
    threads: int = 2,
    progress: ReportBytes | None = None,
) -> None:
    """A new accumulator: for each input in turn, `acc += share * (x - acc)`, all in one pass.

    With no accumulator to start from, the first input is taken as it is, whatever its share.
    """
    if not inputs or len(inputs) != len(shares):
        raise UsageError("a running average needs at least one input, and one share for each")
    weights = weights_of_shares(shares if accumulator else shares[1:])
    with _creating(out) as stack:
        opened = [accumulators.open_accumulator(accumulator, stack)] if accumulator else []
        opened += [open_input(path, weights_key, stack) for path in inputs]
        stack.enter_context(naming_damage(opened))
        targets, parts = accumulators.plan(opened)
        parts = {
            target: [part for part, weight in zip(all_parts, weights, strict=True) if weight]
            for target, all_parts in parts.items()
        }
        write = partial(accumulators.write, out, targets)
        _write(write, parts, [weight for weight in weights if weight], threads, progress, targets_exist=False)


def export(
    accumulator: Path,
    newest: Path,
    out: Path,
    *,
    contents: Contents = "model",
    weights_key: Sequence[str] = (),
    threads: int = 2,
    progress: ReportBytes | None = None,
) -> None:
    """An accumulator's values in the format, the types and the structure of `newest`."""
    with _creating(out) as stack:
        source = open_source(newest, weights_key, stack)
        floats = accumulators.floats_of(Input(newest, source.tensors))
        stack.enter_context(naming_damage([floats]))
        parts = match(floats, [accumulators.open_accumulator(accumulator, stack)])
        _write(partial(source.write, out, contents), parts, [1.0], threads, progress)


def slim(path: Path, out: Path, *, weights_key: Sequence[str] = ()) -> None:
    """A checkpoint less its optimizer, scheduler and generator state, with the weights bit for bit."""
    with _creating(out) as stack:
        source = open_source(path, weights_key, stack)
        stack.enter_context(naming_damage([Input(path, source.tensors)]))
        source.write(out, "model", Engine({}, []))


def _write(
    write: Callable[[Values], None],
    parts: Mapping[Tensor, Sequence[Tensor]],
    weights: Sequence[float],
    threads: int,
    progress: ReportBytes | None,
    targets_exist: bool = True,
) -> None:
    from ckptd.averaging.arithmetic import single_threaded

    engine = Engine(parts, weights, threads=threads, progress=progress, targets_exist=targets_exist)
    with single_threaded():
        write(engine)
    engine.report(finished=True)


@contextmanager
def _creating(out: Path) -> Iterator[ExitStack]:
    """A stack for the inputs. Closing them can still find that one changed, and then `out` goes too."""
    if os.path.lexists(out):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(out))
    try:
        with ExitStack() as stack:
            yield stack
    except BaseException:
        if out.is_dir():
            shutil.rmtree(out, ignore_errors=True)
        else:
            out.unlink(missing_ok=True)
        raise
