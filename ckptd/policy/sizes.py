"""How much disk a run uses, and how much it will need."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TypeVar

from ckptd.config.average import Average
from ckptd.config.policy import Keep
from ckptd.model.context import Context
from ckptd.model.plan import Decision
from ckptd.model.run import File, Run, State

Owner = TypeVar("Owner")

# ckptd leaves room for this many more saves, so that it is never why one fails.
SAVES_RESERVED = 2


def own_bytes(context: Context) -> int:
    """What averages, accumulators and the copies of pins take."""
    copies = sum(each.size for each in context.pin_copies)
    return copies + context.accumulator_bytes + sum(output.size for output in context.outputs.values())


def files_of(run: Run) -> Iterable[File]:
    return (file for checkpoint in (*run.checkpoints, *run.loose) for file in checkpoint.files)


def next_saves(run: Run) -> int:
    """The room to leave for the run's next saves, judged by the largest of its recent ones."""
    recent = [series.checkpoints[-3:] for series in run.series if not series.superseded]
    # A file that is overwritten is often written anew beside the old one first.
    sizes = [max((each.size for each in saves), default=0) for saves in recent or [run.loose]]
    return SAVES_RESERVED * sum(sizes)


def enough(candidates: Iterable[tuple[Owner, int]], needed: int) -> tuple[list[Owner], int]:
    """The first candidates whose sizes add up to `needed`, and the bytes that are still needed then."""
    chosen = []
    for candidate, size in candidates:
        if needed <= 0:
            break
        if size:
            chosen.append(candidate)
            needed -= size
    return chosen, needed


def eviction_order(decisions: Iterable[tuple[Owner, Decision]]) -> list[tuple[Owner, Decision]]:
    """What may go to meet a limit, the least valuable first."""
    evictable = [(owner, each) for owner, each in decisions if each.worth is not None and not each.remove]
    return sorted(
        evictable, key=lambda pair: (pair[1].worth, pair[1].checkpoint.time, pair[1].checkpoint.name)
    )


def peak(
    run: Run, keep: Keep, averages: Sequence[Average], held: Sequence[Average], context: Context
) -> int | None:
    """The most disk that the policy will need, trash aside. `held` are the averages that hold inputs."""
    # Any other rule may keep ever more as the run grows.
    if not keep.has_rule or keep.rules_set - {"max_save", "last", "within"}:
        return None
    total = sum(each.size for each in context.pin_copies)
    for series in run.series:
        complete = [each for each in series.checkpoints if each.state is State.COMPLETE]
        if series.superseded or not complete:
            total += sum(each.size for each in series.checkpoints)
            continue
        newest = keep.newest_places
        if keep.within is not None:
            gaps = [later.time - earlier.time for earlier, later in pairwise(complete[-3:])]
            if min(gaps, default=0) <= 0:
                return None
            newest = max(newest, int(keep.within // min(gaps)) + 1)
        best = dict.fromkeys(keep.best_by, keep.max_save or 1)
        spaced = 0
        for average in held:
            if average.stride:
                spaced += (average.count or 0) + 1
            elif average.ranked and average.by:
                best[average.by] = max(best.get(average.by, 0), average.count or 0)
            else:
                newest = max(newest, average.count or 1)
        claimed = sum(bool(each.needed) or each.name in context.pins for each in complete)
        # One more is being written while all of these still stand.
        total += (newest + sum(best.values()) + spaced + claimed + 1) * max(each.size for each in complete)
        weights = complete[-1].weights_bytes or complete[-1].size
        for average in averages if not series.not_averaged else ():
            output = complete[-1].size if average.contents == "full" else weights
            # Its replacement is staged beside it.
            total += 2 * (output + (2 * weights if average.running else 0))
    return total
