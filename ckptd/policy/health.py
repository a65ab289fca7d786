"""Which checkpoints of a series may fill a place, and which are known to be healthy."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ckptd.model.health import Health
from ckptd.model.run import Checkpoint, Run, Series, State
from ckptd.model.stored import Facts
from ckptd.policy.ranking import under_each_reading

_PARAMETER = re.compile(r"(^|[./_:])(weights?|bias|kernel|gamma|beta|embeddings?|[wb]\d*)($|[/_:])", re.I)


# A check that is older than this no longer lets another checkpoint go.
TRUSTED_FOR = 86400.0


class Onset(NamedTuple):
    step: int
    certain: bool


class CheckedSeries(Struct, frozen=True, kw_only=True):
    series: Series
    # Names the series since its last rewind, which may have begun another model.
    since_rewind: str
    # Complete, and not known to be diverged or damaged. In step order.
    usable: tuple[Checkpoint, ...]
    diverged: tuple[Checkpoint, ...]
    # By name: what is wrong with it.
    damaged: dict[str, str]
    # Names of the usable checkpoints that no worker has read yet.
    unverified: frozenset[str]
    # Names of the usable checkpoints whose optimizer state no worker has read yet.
    optimizer_unverified: frozenset[str]
    # Names of the usable checkpoints that were read too long ago, or that something has touched since.
    stale: frozenset[str] = frozenset()
    # By name: why training cannot resume from a usable checkpoint.
    cannot_resume: dict[str, str]
    # The tensors that were not finite at the series' start, once that is known.
    baseline: tuple[str, ...] | None
    # The checkpoint that must be read to learn the baseline.
    start: Checkpoint | None = None
    # Unverified and stale checkpoints fill no place. This shows what stays if each of them proves bad.
    verified_only: bool = False

    def only_verified(self) -> "CheckedSeries":
        return replace(self, verified_only=True)

    def under_each_reading(self) -> list["CheckedSeries"]:
        """Itself, or where its logs have several readings, one with the scores of each."""
        if not any(each.readings for each in self.usable):
            return [self]
        pairs = zip(*map(under_each_reading, (self.usable, self.series.checkpoints)), strict=True)
        return [
            replace(self, usable=usable, series=replace(self.series, checkpoints=every))
            for usable, every in pairs
        ]

    def fills_place(self, checkpoint: Checkpoint) -> bool:
        return not self.verified_only or (
            checkpoint.name not in self.unverified and checkpoint.name not in self.stale
        )

    def may_resume(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.resumable and checkpoint.name not in self.cannot_resume

    def fills_resume_place(self, checkpoint: Checkpoint) -> bool:
        return self.fills_place(checkpoint) and not (
            self.verified_only and checkpoint.name in self.optimizer_unverified
        )

    def first(self, places: int, ordered: Iterable[Checkpoint]) -> Iterator[Checkpoint]:
        """The checkpoints from the start of `ordered` up to the one that fills the last place."""
        for checkpoint in ordered:
            if places <= 0:
                return
            yield checkpoint
            places -= self.fills_place(checkpoint)

    def onset(self, recorded: int | None) -> Onset | None:
        """Where it diverged, if it has not recovered since. `recorded` outlives the evidence."""
        healthy = max((each.step for each in self.usable if each.name not in self.unverified), default=-1)
        steps = [each.step for each in self.diverged if each.step > healthy]
        if not steps:
            return None
        step = recorded if recorded is not None and healthy < recorded < steps[0] else steps[0]
        return Onset(step, certain=not any(healthy < each.step < step for each in self.usable))


def checked_series(
    run: Run, series: Series, facts: Facts, verify: str, now: float | None = None
) -> CheckedSeries:
    """Without `now`, no check counts as stale."""
    since_rewind = _since_rewind(run, series)
    ordered = tuple(sorted(series.checkpoints, key=lambda each: (each.step, each.time, each.name)))
    complete = [each for each in ordered if each.state is State.COMPLETE]
    health = {each.name: facts.health[each.stamp] for each in complete if each.stamp in facts.health}
    damaged, cannot_resume = _damage(health, verify)
    # No trainer deletes its newest save and leaves older ones. A user does, in order to resume from those.
    last = max((each.step for each in ordered if not each.held_only), default=math.inf)
    sound = [
        each for each in complete if each.name not in damaged and (each.step <= last or series.superseded)
    ]

    baseline, start = facts.baselines.get(since_rewind), None
    if baseline is None:
        baseline, start = _baseline(sound, health)
    diverged = {each.name: each for each in sound if _has_diverged(health.get(each.name), baseline)}
    usable = [each for each in sound if each.name not in diverged]
    checks = [(each, health.get(each.name)) for each in usable]
    read = checks if verify != "structure" else []
    return CheckedSeries(
        series=replace(series, checkpoints=ordered),
        since_rewind=since_rewind,
        usable=tuple(usable),
        diverged=tuple(diverged.values()),
        damaged=damaged,
        unverified=frozenset(
            each.name for each, check in checks if not _is_verified(check, verify, baseline)
        ),
        optimizer_unverified=frozenset(
            each.name for each, check in read if _lacks_optimizer_check(each, check)
        ),
        stale=frozenset(each.name for each, check in read if _is_stale(each, check, now)),
        cannot_resume=cannot_resume,
        baseline=baseline,
        start=start,
    )


def _since_rewind(run: Run, series: Series) -> str:
    names = [each.name for each in series.checkpoints] if series.superseded else run.sightings
    rewind = max((run.sightings[name].superseded_at for name in names if name in run.sightings), default=0)
    return f"{series.key} {'until' if series.superseded else 'since'} {rewind:.0f}"


def _damage(health: Mapping[str, Health], verify: str) -> tuple[dict[str, str], dict[str, str]]:
    """By name: what is wrong with each damaged checkpoint, and why training cannot resume from others."""
    cannot_resume = {name: found.optimizer_damage for name, found in health.items() if found.optimizer_damage}
    damaged = {name: found.damage for name, found in health.items() if found.damage}
    return (cannot_resume | damaged, {}) if verify == "full" else (damaged, cannot_resume)


def _baseline(
    sound: Sequence[Checkpoint], health: Mapping[str, Health]
) -> tuple[tuple[str, ...] | None, Checkpoint | None]:
    """The series' baseline, or else the checkpoint that must be read to learn it."""
    read = [found for found in health.values() if not found.damage and not found.unread]
    if any(not found.non_finite for found in read):
        return (), None
    if read and sound and sound[0].name in health:
        return _excusable(health[sound[0].name]), None
    return None, sound[0] if read and sound else None


def _has_diverged(check: Health | None, baseline: tuple[str, ...] | None) -> bool:
    return check is not None and baseline is not None and not check.non_finite.keys() <= set(baseline)


def _is_verified(check: Health | None, verify: str, baseline: tuple[str, ...] | None) -> bool:
    if check is None:
        return verify == "structure"
    is_deep_enough = verify != "full" or check.full or bool(check.unread)
    return is_deep_enough and (baseline is not None or not check.non_finite)


def _lacks_optimizer_check(checkpoint: Checkpoint, check: Health | None) -> bool:
    return checkpoint.has_optimizer and not (check and check.full)


def _is_stale(checkpoint: Checkpoint, check: Health | None, now: float | None) -> bool:
    if check is None or check.unread or now is None:
        return False
    return check.ctime_ns != checkpoint.ctime_ns or now - check.checked_at > TRUSTED_FOR


def fault_of(check: Health | None) -> str:
    """What is wrong with weights that have no series to be compared with."""
    if check is None:
        return ""
    if _has_diverged(check, _excusable(check)):
        return "its weights are not finite"
    return check.damage or check.optimizer_damage


def _excusable(first: Health) -> tuple[str, ...]:
    """The tensors of a series' first checkpoint that are not finite by design.

    A mask of minus infinity always is. So are a few buffers, such as an observer's range. A parameter, or
    half of the model, is not: that run had diverged before ckptd first saw it.
    """
    suspect = [name for name, worst in first.non_finite.items() if worst != "-inf"]
    broken = 2 * len(suspect) >= first.tensors or any(map(_PARAMETER.search, suspect))
    return tuple(sorted(first.non_finite.keys() - (suspect if broken else ())))
