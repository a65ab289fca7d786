"""Reads checkpoints, to learn whether they are healthy."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ckptd import averaging
from ckptd.jobs.protocol import JobKind, Work
from ckptd.model.health import Health, after
from ckptd.model.jobs import Outcome, Verify
from ckptd.model.run import Checkpoint
from ckptd.model.text import printable


def check(
    locate: Callable[[str], Path],
    checkpoint: Checkpoint,
    weights_key: Sequence[str],
    *,
    full: bool = False,
    limit: int | None = None,
    threads: int = 1,
) -> Health:
    first_save = checkpoint.step == 0 or checkpoint.ordinal <= 1
    check_one = partial(
        averaging.check, weights_key=weights_key, first_save=first_save, limit=limit, threads=threads
    )
    others = [locate(member) for member in checkpoint.optimizer_members]
    health = check_one(locate(checkpoint.source), full=full, others=others, checksums=True)
    for source in checkpoint.other_sources:
        found, name = check_one(locate(source)), printable(source.removeprefix(f"{checkpoint.path}/"))
        non_finite = {f"{name}/{tensor}": worst for tensor, worst in found.non_finite.items()}
        health = replace(
            health,
            damage=health.damage or (found.damage and f"{name}: {found.damage}"),
            tensors=health.tensors + found.tensors,
            non_finite=health.non_finite | non_finite,
        )
    return health


def reread(work: Work, checkpoint: Checkpoint, *, full: bool) -> str:
    """Compare a checkpoint with its checksums, if it has any. Returns the damage that is news."""
    earlier = work.order.health.get(checkpoint.stamp)
    if earlier is None or not earlier.checksum:
        return ""
    found = check(
        work.run.locate,
        checkpoint,
        work.order.job.weights_key,
        full=full and earlier.full,
        threads=work.order.threads,
    )
    work.health[checkpoint.stamp] = found
    damage = damage_since(earlier, found)
    return damage and f"{checkpoint.name} is damaged: {damage}"


def damage_since(earlier: Health, found: Health) -> str:
    found = after(earlier, found)
    return found.damage or ("" if earlier.optimizer_damage else found.optimizer_damage)


class VerifyKind(JobKind[Verify]):
    def perform(self, work: Work, job: Verify) -> Outcome:
        problems = []
        for checkpoint in job.inputs:
            try:
                work.health[checkpoint.stamp] = check(
                    work.run.locate, checkpoint, job.weights_key, full=job.full, threads=work.order.threads
                )
            except OSError as error:
                problems.append(f"cannot read {checkpoint.name}: {error.strerror}")
        return Outcome(error="; ".join(problems))
