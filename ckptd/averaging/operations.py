"""What workers ask of the engine. Each writes a new `out`, or fails and leaves none.

The caller stages, syncs and renames. `OSError`, a full disk's included, propagates. The modules that import
torch are imported late, so that `slim` and the health checks do without it.
"""

import errno
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ckptd.averaging.engine import Engine, ReportBytes
from ckptd.averaging.inputs import Input, naming_damage, open_input, open_source, unrelated
from ckptd.averaging.pieces import Noticed
from ckptd.averaging.schemes import weights_for, weights_of_shares
from ckptd.formats.protocol import Values
from ckptd.formats.tensors import Tensor
from ckptd.model.errors import UsageError
from ckptd.model.run import Contents

if TYPE_CHECKING:
    from ckptd.averaging.planning import Inputs, Mixture


def average(
    inputs: Sequence[Path],
    out: Path,
    *,
    weights: Sequence[float] | None = None,
    named: bool = False,
    several_runs: bool = False,
    contents: Contents = "model",
    weights_key: Sequence[str] = (),
    threads: int = 2,
    progress: ReportBytes | None = None,
) -> str:
    """The weighted mean of `inputs`, oldest first, in the format and the structure of the last.

    An input whose weight is zero is not opened, but the last gives its integers and structure all the same.
    LoRA adapters are joined by rank if they come from `several_runs`, or a user `named` unrelated ones.
    Returns a warning if a user named inputs whose mean is unlikely to work.
    """
    from ckptd.averaging import adapters

    shares = weights_for("uniform" if weights is None else weights, len(inputs))
    with _creating(out) as stack:
        opened = [
            open_input(path, weights_key, stack)
            for path, share in zip(inputs[:-1], shares, strict=False)
            if share
        ]
        shares = [*filter(None, shares[:-1]), shares[-1]]
        source = open_source(inputs[-1], weights_key, stack)
        opened.append(Input(inputs[-1], source.tensors))
        stack.enter_context(naming_damage(opened))
        warning = (
            unrelated([each for each, share in zip(opened, shares, strict=True) if share]) if named else ""
        )
        if (several_runs or warning) and len(opened) > 1 and adapters.must_be_joined(opened):
            warning = ""
            joined = adapters.JoinedAdapter(opened, shares, contents)
            matched, write = joined.others, partial(joined.write, out)
        else:
            matched, write = _matched(opened, shares), partial(source.write, out, contents)
        noticed = _write(write, matched.mixture(shares), threads, progress)
        matched.refuse_non_finite(_names(matched.stored, noticed.non_finite), shares)
        # Pruning is rare, so it costs less to write a pruned model twice than to search every model first.
        if pruned := matched.pruned(noticed.sparse if shares[-1] else None):
            _remove(out)
            _write(write, matched.mixture(shares, pruned), threads, progress)
    return warning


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
    from ckptd.averaging import accumulator as accumulators

    if not inputs or len(inputs) != len(shares):
        raise UsageError("a running average needs at least one input, and one share for each")
    weights = weights_of_shares(shares if accumulator else shares[1:])
    with _creating(out) as stack:
        running = accumulators.open_accumulator(accumulator, stack) if accumulator else None
        opened = [running.means] if running else []
        opened += [open_input(path, weights_key, stack) for path in inputs]
        stack.enter_context(naming_damage(opened))
        matched = _matched(opened, weights)
        new = accumulators.NewAccumulator(matched, running, weights)
        noticed = _write(partial(new.write, out), new.mixture, threads, progress, targets_exist=False)
        matched.refuse_non_finite(_names(new.tensors, noticed.non_finite), weights)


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
    from ckptd.averaging import accumulator as accumulators

    with _creating(out) as stack:
        source = open_source(newest, weights_key, stack)
        running = accumulators.open_accumulator(accumulator, stack)
        opened = [running.means, Input(newest, source.tensors)]
        stack.enter_context(naming_damage(opened))
        matched = _matched(opened, [1, 0])
        mixture = matched.mixture([1, 0], accumulators.pruned(matched, running))
        noticed = _write(partial(source.write, out, contents), mixture, threads, progress)
        matched.refuse_non_finite(_names(source.tensors, noticed.non_finite), [1, 0])


def slim(path: Path, out: Path, *, weights_key: Sequence[str] = ()) -> None:
    """A checkpoint less its optimizer, scheduler and generator state, with the weights bit for bit."""
    with _creating(out) as stack:
        source = open_source(path, weights_key, stack)
        stack.enter_context(naming_damage([Input(path, source.tensors)]))
        source.write(out, "model", Engine({}, []))


def _matched(opened: Sequence[Input], weights: Sequence[float]) -> "Inputs":
    from ckptd.averaging.planning import Inputs

    matched = Inputs(opened)
    matched.refuse_zeroed(weights)
    return matched


def _names(tensors: Mapping[str, Tensor], wanted: Collection[Tensor]) -> list[str]:
    return [name for name, tensor in tensors.items() if tensor in wanted]


def _write(
    write: Callable[[Values], None],
    mixture: "Mixture",
    threads: int,
    progress: ReportBytes | None,
    targets_exist: bool = True,
) -> Noticed:
    from ckptd.averaging.arithmetic import single_threaded

    engine = Engine(
        mixture.parts,
        mixture.weights,
        mixture.replacements,
        threads=threads,
        progress=progress,
        targets_exist=targets_exist,
    )
    with single_threaded():
        write(engine)
    engine.report(finished=True)
    return engine.noticed


@contextmanager
def _creating(out: Path) -> Iterator[ExitStack]:
    """A stack for the inputs. Closing them can still find that one changed, and then `out` goes too."""
    if os.path.lexists(out):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(out))
    try:
        with ExitStack() as stack:
            yield stack
    except BaseException:
        _remove(out)
        raise


def _remove(out: Path) -> None:
    if out.is_dir():
        shutil.rmtree(out, ignore_errors=True)
    else:
        out.unlink(missing_ok=True)
