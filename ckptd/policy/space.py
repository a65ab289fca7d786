"""Disk use, eviction, and which trash goes when room runs out."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TypeVar

from ckptd.config.average import Average
from ckptd.config.policy import Keep
from ckptd.model.context import Context
from ckptd.model.plan import Decision
from ckptd.model.run import Checkpoint, File, Run, State
from ckptd.model.stored import TrashEntry

Owner = TypeVar("Owner")

# ckptd leaves room for this many more saves, so that it is never why one fails.
SAVES_RESERVED = 2


def bytes_of(files: Iterable[File]) -> int:
    """Hard links count once."""
    plain, linked = 0, {}
    for file in files:
        if file.links > 1:
            linked[file.inode] = file.size
        else:
            plain += file.size
    return plain + sum(linked.values())


def freed_by(checkpoints: Iterable[Checkpoint]) -> int:
    """A file with a hard link elsewhere frees nothing."""
    files = [file for checkpoint in checkpoints for file in checkpoint.files]
    going = Counter(file.inode for file in files if file.links > 1)
    return bytes_of(file for file in files if file.links <= max(1, going[file.inode]))


def own_bytes(context: Context) -> int:
    """What averages and accumulators take."""
    return context.accumulator_bytes + sum(output.size for output in context.outputs.values())


def files_of(run: Run) -> Iterable[File]:
    return (file for checkpoint in (*run.checkpoints, *run.loose) for file in checkpoint.files)


def one_save(run: Run) -> int:
    """The bytes of the run's next save, judged by the largest of its recent ones."""
    current = [series.checkpoints[-3:] for series in run.series if not series.superseded]
    return sum(max((each.size for each in recent), default=0) for recent in current)


def eviction_order(decisions: Iterable[tuple[Owner, Decision]]) -> list[tuple[Owner, Decision]]:
    """What may go to meet a limit, the least valuable first."""
    evictable = [(owner, each) for owner, each in decisions if each.worth is not None and not each.remove]
    return sorted(
        evictable, key=lambda pair: (pair[1].worth, pair[1].checkpoint.time, pair[1].checkpoint.name)
    )


def evictions(
    decisions: Iterable[tuple[Owner, Decision]], over: int
) -> tuple[list[tuple[Owner, Decision]], int]:
    """What must go to free `over` bytes, and the bytes still over when it has."""
    chosen = []
    for owner, decision in eviction_order(decisions):
        if over <= 0:
            break
        if freed := freed_by([decision.checkpoint]):
            chosen.append((owner, decision))
            over -= freed
    return chosen, over


def over_limit(limit: str, evict: bool) -> str:
    remedy = (
        "what is left is the best or protected, so it cannot be"
        if evict
        else "keep fewer checkpoints, or set evict = true to let kept ones go"
    )
    return f"{limit} is not met: {remedy}"


def trash_to_empty(
    entries: Iterable[tuple[Owner, TrashEntry]], needed: int
) -> list[tuple[Owner, TrashEntry]]:
    """Oldest first, what the brake holds last, and only as much as is needed."""
    chosen = []
    for owner, entry in sorted(entries, key=lambda pair: (pair[1].braked, pair[1].time, pair[1].step)):
        if needed <= 0:
            break
        if entry.frees:
            chosen.append((owner, entry))
            needed -= entry.frees
    return chosen


def peak(
    run: Run, keep: Keep, averages: Sequence[Average], held: Sequence[Average], context: Context
) -> int | None:
    """The most disk that the policy will need, trash aside. `held` are the averages that hold inputs."""
    if not keep.has_rule or keep.every:
        return None
    total = 0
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
