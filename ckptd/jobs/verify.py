"""Reads checkpoints, to learn whether they are healthy."""

from ckptd import averaging
from ckptd.jobs.protocol import JobKind, Work
from ckptd.model.jobs import Outcome, Verify


class VerifyKind(JobKind[Verify]):
    def perform(self, work: Work, job: Verify) -> Outcome:
        problems = []
        for checkpoint in job.inputs:
            inside = tuple(f"{member}/" for member in checkpoint.optimizer_members)
            others = [
                work.run.locate(file.path)
                for file in checkpoint.files
                if file.path in checkpoint.optimizer_members or file.path.startswith(inside)
            ]
            try:
                work.health[checkpoint.stamp] = averaging.check(
                    work.source(checkpoint), full=job.full, weights_key=job.weights_key, others=others
                )
            except OSError as error:
                problems.append(f"cannot read {checkpoint.name}: {error.strerror}")
        return Outcome(error="; ".join(problems))
