"""The limits that span runs: a watch's budget, and the free space of a disk."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from ckptd.config.policy import Watch
from ckptd.model.context import Pressure
from ckptd.model.plan import Plan
from ckptd.model.text import size_text
from ckptd.policy import space


class Limit(Struct, frozen=True):
    name: str
    # The runs that share it, each with its plan under no pressure.
    plans: Sequence[Plan]
    # Bytes that can be written before it is reached. Negative once it is passed.
    room: int


def budget_limit(watch: Watch, plans: Sequence[Plan]) -> Limit | None:
    if watch.budget is None:
        return None
    # Runs may share files through hard links.
    shared = space.bytes_of(file for plan in plans for file in space.files_of(plan.run))
    own = sum(plan.used - space.bytes_of(space.files_of(plan.run)) for plan in plans)
    return Limit(f"the watch's budget of {size_text(watch.budget)}", plans, watch.budget - shared - own)


def disk_limit(watch: Watch, plans: Sequence[Plan], free: int, total: int) -> Limit:
    floor = watch.min_free or 0
    floor = int(total * float(floor.removesuffix("%")) / 100) if isinstance(floor, str) else floor
    return Limit(f"min_free of {size_text(floor)}", plans, free - floor)


def pressures(limits: Sequence[Limit], may_evict: Mapping[Path, bool]) -> dict[Path, Pressure]:
    """For each run that a limit bears on. Trash and planned removals count as freed."""
    found: dict[Path, Pressure] = {}
    for limit in limits:
        room = limit.room + sum(plan.trash for plan in limit.plans)
        over = -room - sum(plan.freeable for plan in limit.plans)
        evictable = (
            (plan.run.path, each)
            for plan in limit.plans
            if may_evict[plan.run.path]
            for each in plan.decisions
        )
        chosen, over = space.evictions(evictable, over) if over > 0 else ([], 0)
        evict: dict[Path, dict[str, str]] = {}
        for path, decision in chosen:
            evict.setdefault(path, {})[decision.checkpoint.name] = limit.name
        for plan in limit.plans:
            path = plan.run.path
            if room >= plan.room_wanted and over <= 0 and path not in evict:
                continue
            before = found.get(path, Pressure())
            found[path] = Pressure(
                room=room if before.room is None else min(room, before.room),
                evict=before.evict | evict.get(path, {}),
                warning=space.over_limit(limit.name, may_evict[path]) if over > 0 else before.warning,
            )
    return found
