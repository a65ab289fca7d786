"""Shares out the room under a limit: a run's budget, a watch's budget, or the free space of a disk."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from ckptd.config.policy import Watch
from ckptd.model.context import Context, Pressure, Shortage
from ckptd.model.jobs import AnyJob
from ckptd.model.plan import Plan
from ckptd.model.run import freed_by
from ckptd.model.text import size_text
from ckptd.policy import sizes
from ckptd.policy.retention.trash import purge_order
from ckptd.system.room import Room

# Averages that nobody asked for take at most one part in this many of a file system's free space.
_UNASKED_SHARE = 10
_UNASKED_LIMIT = "an average that nobody asked for takes at most a tenth of the free space: use --average"


@dataclass(frozen=True)
class Demand:
    """What one run would do if there were no limit."""

    plan: Plan
    context: Context
    may_evict: bool

    @cached_property
    def claimed(self) -> int:
        """The room that others must leave it: for its next saves, and for the jobs that are writing."""
        return self.plan.reserve + sum(job.bytes for job in self.context.in_flight)

    @cached_property
    def unasked(self) -> int:
        """What the averages take that nobody asked for, with those that are being made."""
        return self.plan.unasked + sum(map(self.adds_unasked, self.context.in_flight))

    def adds_unasked(self, job: AnyJob) -> int:
        return job.bytes if job.optional and Path(job.output) not in self.context.outputs else 0

    @cached_property
    def wanted(self) -> int:
        """With this much room, no limit changes its plan."""
        return self.plan.next_saves + sum(job.bytes for job in (*self.plan.jobs, *self.context.in_flight))


class Limit(Struct, frozen=True):
    name: str
    # Bytes that can be written before it is reached. Negative once it is passed.
    room: int
    # What the runs of other watches claim of that room.
    claimed_elsewhere: int = 0
    # What averages that nobody asked for may still take.
    unasked_room: float = math.inf

    def is_reached_by(self, wanted: int, adds_unasked: int = 0) -> bool:
        return wanted > self.room - self.claimed_elsewhere or adds_unasked > max(0, self.unasked_room)


def disk_limit(watch: Watch, room: Room, unasked: int, elsewhere: int) -> Limit:
    floor = watch.min_free or 0
    floor = int(room.total * float(floor.removesuffix("%")) / 100) if isinstance(floor, str) else floor
    name = f"min_free of {size_text(floor)}" if floor else "the disk"
    return Limit(name, room.free - floor, elsewhere, (room.free + unasked) // _UNASKED_SHARE - unasked)


def pressures(limit: Limit, demands: Sequence[Demand]) -> dict[Path, Pressure]:
    """For each run whose plan a limit changes that has been reached."""
    found: defaultdict[Path, Pressure] = defaultdict(Pressure)
    missing, short = _share_among_jobs(limit, demands)
    for run, shortages in missing.items():
        found[run] |= Pressure(missing=shortages)

    over = -limit.room - sum(each.plan.trash + each.plan.freeable for each in demands)
    evictable = ((one.plan.run.path, each) for one in demands if one.may_evict for each in one.plan.decisions)
    order = sizes.eviction_order(evictable) if over > 0 else []
    sized = (((run, each.checkpoint.name), freed_by(each.checkpoint.files)) for run, each in order)
    evicted, over = sizes.enough(sized, over)
    for run, names in _by_run(evicted).items():
        found[run] |= Pressure(evict=dict.fromkeys(names, limit.name), purge=frozenset(names))
    for each in demands if over > 0 else ():
        remedy = (
            "what is left is the best or protected, so it cannot be"
            if each.may_evict
            else "keep fewer checkpoints, or set evict = true to let kept ones go"
        )
        found[each.plan.run.path] |= Pressure(warnings=(f"{limit.name} is not met: {remedy}",))

    for run, names in _by_run(_released(limit, demands, evicted)).items():
        found[run] |= Pressure(release=frozenset(names), purge=frozenset(names))

    purged, _ = sizes.enough(_trash_in_order(demands), short)
    for run, names in _by_run(purged).items():
        found[run] |= Pressure(purge=frozenset(names))
    return dict(found)


def _released(
    limit: Limit, demands: Sequence[Demand], evicted: Sequence[tuple[Path, str]]
) -> list[tuple[Path, str]]:
    """What waits for a mirror and must make room for the next saves. What only a link keeps goes first."""
    reserve = limit.claimed_elsewhere + sum(each.plan.reserve for each in demands)
    if not (reserve and any(each.plan.mirror for each in demands)):
        return []
    removals = [(one.plan.run.path, each) for one in demands for each in one.plan.removals]
    going = freed_by([file for _, each in removals if each.wanted is None for file in each.checkpoint.files])
    needed = reserve - limit.room - going - sum(each.plan.trash for each in demands)
    waiting = sorted(
        (
            (not each.checkpoint.held_only, each.wanted),
            each.checkpoint.time,
            run,
            each.checkpoint.name,
            freed_by(each.checkpoint.files),
        )
        for run, each in removals
        if each.wanted is not None
    )
    released, _ = sizes.enough((((run, name), size) for _, _, run, name, size in waiting), needed)
    return [*released, *evicted]


def _share_among_jobs(limit: Limit, demands: Sequence[Demand]) -> tuple[dict[Path, dict[str, Shortage]], int]:
    """The jobs that must wait, by run, and the bytes of trash that must go for the saves and other jobs."""
    reserve = limit.claimed_elsewhere + sum(each.plan.reserve for each in demands)
    left = limit.room - limit.claimed_elsewhere - sum(each.claimed for each in demands)
    trash = sum(each.plan.trash for each in demands)
    short = reserve - limit.room
    missing: defaultdict[Path, dict[str, Shortage]] = defaultdict(dict)
    jobs = [
        (each.plan, job, each.adds_unasked(job)) for each in demands for job in each.plan.jobs if job.bytes
    ]
    unasked_room = limit.unasked_room
    for plan, job, unasked in sorted(
        jobs, key=lambda pair: (not pair[0].live, pair[1].optional, pair[1].run)
    ):
        # Trash goes early only for what was asked for, in a run that is still saving.
        may_purge = plan.live and not job.optional
        # A run that has stopped may be waiting in a queue, so its own jobs leave room for its next saves.
        available = left + trash * may_purge - max(0, plan.next_saves - reserve)
        if available < job.bytes:
            missing[plan.run.path][job.label] = Shortage(job.bytes - available, limit.name)
        elif unasked > max(0, unasked_room):
            missing[plan.run.path][job.label] = Shortage(
                int(unasked - unasked_room) * _UNASKED_SHARE, _UNASKED_LIMIT
            )
        else:
            unasked_room -= unasked
            left -= job.bytes
            short += job.bytes * may_purge
    return missing, short


def _trash_in_order(demands: Sequence[Demand]) -> Iterator[tuple[tuple[Path, str], int]]:
    """Entries by id, and by name the checkpoints about to become entries, each with what it frees."""
    candidates = []
    for demand in demands:
        run = demand.plan.run
        for entry in () if run.doubt else demand.context.trash:
            candidates.append((purge_order(entry), run.path, entry.id, entry.frees))
        for each in (each for each in demand.plan.removals if each.wanted is None):
            order = each.first_pass, math.inf, each.checkpoint.step
            candidates.append((order, run.path, each.checkpoint.name, freed_by(each.checkpoint.files)))
    return (((run, key), size) for _, run, key, size in sorted(candidates))


def _by_run(pairs: Sequence[tuple[Path, str]]) -> dict[Path, list[str]]:
    names = defaultdict(list)
    for run, name in pairs:
        names[run].append(name)
    return names
