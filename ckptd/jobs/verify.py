"""Reads checkpoints, to learn whether they are healthy."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ckptd import averaging
from ckptd.jobs.protocol import JobKind, Work
from ckptd.model.health import Health
from ckptd.model.jobs import Outcome, Verify
from ckptd.model.run import Checkpoint


def check(
    locate: Callable[[str], Path],
    checkpoint: Checkpoint,
    weights_key: Sequence[str],
    *,
    full: bool = False,
    limit: int | None = None,
) -> Health:
    inside = tuple(f"{member}/" for member in checkpoint.optimizer_members)
    others = [
        locate(file.path)
        for file in checkpoint.files
        if file.path in checkpoint.optimizer_members or file.path.startswith(inside)
    ]
    first_save = checkpoint.step == 0 or checkpoint.ordinal <= 1
    return averaging.check(
        locate(checkpoint.source),
        full=full,
        weights_key=weights_key,
        others=others,
        first_save=first_save,
        limit=limit,
        checksums=True,
    )


class VerifyKind(JobKind[Verify]):
    def perform(self, work: Work, job: Verify) -> Outcome:
        problems = []
        for checkpoint in job.inputs:
            try:
                work.health[checkpoint.stamp] = check(
                    work.run.locate, checkpoint, job.weights_key, full=job.full
                )
            except OSError as error:
                problems.append(f"cannot read {checkpoint.name}: {error.strerror}")
        return Outcome(error="; ".join(problems))
