"""Which save a training resumes from. `latest` and `fetch` both ask here."""

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar

from ckptd.model.layout import CAPTURED
from ckptd.model.run import Checkpoint, Run
from ckptd.model.vocabulary import names_the_last


class Resumable(Protocol):
    """A checkpoint, or its copy."""

    @property
    def name(self) -> str: ...
    @property
    def time(self) -> float: ...
    @property
    def counters(self) -> dict[str, int]: ...
    @property
    def has_optimizer(self) -> bool: ...


T = TypeVar("T", bound=Resumable)


def save_to_resume(ends: Sequence[T], unnumbered: Sequence[T]) -> T | None:
    """Of the newest save of each series, and the weights that are in none. An optimizer comes first."""
    last = max(ends, key=lambda each: each.time, default=None)
    unnumbered = [each for each in unnumbered if last is None or not _is_starting_point(each, last)]
    if any(each.has_optimizer for each in (*ends, *unnumbered)):
        ends, unnumbered = ([each for each in saves if each.has_optimizer] for saves in (ends, unnumbered))
    found = max(ends, key=lambda each: each.time, default=None)
    for each in sorted(unnumbered, key=lambda each: (names_the_last(each.name), each.time), reverse=True):
        if found is None or _is_further(each, found):
            found = each
    return found


def lead(counters: Mapping[str, int], others: Mapping[str, int]) -> int | None:
    """How far one save is ahead of another. None if they count nothing in the same unit."""
    units = (unit for unit in ("step", "epoch") if unit in counters and unit in others)
    return next((counters[unit] - others[unit] for unit in units), None)


def _is_starting_point(weights: Resumable, last: Resumable) -> bool:
    """A pretrained model was there before the training's saves, and its counters are another training's."""
    ahead = lead(weights.counters, last.counters)
    return weights.time < last.time and not names_the_last(weights.name) and (ahead is None or ahead > 0)


def _is_further(weights: Resumable, than: Resumable) -> bool:
    if than.name.startswith(f"{CAPTURED}/{weights.name}/"):
        # The trainer knows the file, and not ckptd's copy of it.
        return weights.time >= than.time
    if (ahead := lead(weights.counters, than.counters)) is not None:
        return ahead > 0 and (weights.time >= than.time or names_the_last(weights.name))
    return weights.time > than.time and (weights.has_optimizer or names_the_last(weights.name))


def may_resume_from(run: Run, weights: Checkpoint) -> bool:
    """Of weights that are in no series. Those from before a rewind are not of the training that goes on."""
    rewinds = (each for series in run.series for each in series.rewinds)
    return weights.resumable and all(each.time <= weights.time for each in rewinds)
