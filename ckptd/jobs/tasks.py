"""What a worker does for each kind of job. Its working directory is the job's staging directory."""

import os
import time
from contextlib import suppress
from pathlib import Path

from ckptd import averaging
from ckptd.averaging.schemes import weights_for
from ckptd.jobs import copies
from ckptd.jobs.evaluation import evaluate
from ckptd.jobs.search import AverageMaker, Candidate
from ckptd.model.errors import CkptdError
from ckptd.model.health import Health
from ckptd.model.jobs import Archive, Capture, Combine, Evaluate, Order, Outcome, Recipe, Slim, Verify
from ckptd.model.run import Checkpoint
from ckptd.model.text import listed
from ckptd.store.access import finalise
from ckptd.store.accumulators import RUNNING
from ckptd.store.directory import Directory
from ckptd.store.staging import PROGRESS, STAGED_ACCUMULATOR, STAGED_COPY, STAGED_OUTPUT

_PROGRESS_EVERY = 0.25


def running_shares(recipe: Recipe, before: int, count: int) -> list[float]:
    """How far each of `count` more inputs moves an accumulator that holds `before`."""
    return [1 - recipe.decay if recipe.decay and n else 1 / (n + 1) for n in range(before, before + count)]


def running_weights(recipe: Recipe, count: int) -> tuple[float, ...]:
    """What each input weighs in the end."""
    if not recipe.decay:
        return tuple(weights_for("uniform", count))
    return tuple((1 - recipe.decay if n else 1) * recipe.decay ** (count - 1 - n) for n in range(count))


class Task:
    def __init__(self, run: Directory, order: Order) -> None:
        self._run = run
        self._order = order
        self._reported = time.monotonic()
        # What is found on the way counts even if the job fails.
        self.health: dict[str, Health] = {}
        self.evaluations = dict(order.job.evaluations) if isinstance(order.job, Combine) else {}

    def perform(self) -> Outcome:
        match job := self._order.job:
            case Verify():
                return self._verify(job)
            case Combine():
                return self._fold(job) if job.recipe.running else self._combine(job)
            case Evaluate():
                return self._evaluate(job)
            case Capture():
                copies.clone(self._run, job.inputs[0].source, Path(STAGED_COPY))
                self._finalise(Path(STAGED_COPY))
            case Slim():
                self._slim(job)
            case Archive():
                return Outcome(archived=str(copies.archive(self._run, job.inputs[0], Path(job.destination))))
        return Outcome()

    def _source(self, checkpoint: Checkpoint) -> Path:
        return self._run.path / checkpoint.source

    def _progress(self, done: int, total: int) -> None:
        if total and time.monotonic() - self._reported > _PROGRESS_EVERY:
            self._reported = time.monotonic()
            with suppress(OSError):
                Path(PROGRESS).write_text(f"{done / total:.3f}")

    def _finalise(self, staged: Path, *also: str) -> None:
        paths = [*also]
        for checkpoint in self._order.job.reads:
            inside = [file.path for file in checkpoint.files if file.path.startswith(checkpoint.source)]
            paths += [*inside, *(str(above) for path in inside for above in Path(path).parents[:-1])]
        statuses = [status for path in set(paths) if (status := self._run.status(path))]
        # The run's own mode guards its files, but not a copy that is published elsewhere.
        finalise(staged, [*statuses, *([self._run.home] if self._order.shelf else [])], self._run.home.st_gid)

    def _verify(self, job: Verify) -> Outcome:
        problems = []
        for checkpoint in job.inputs:
            inside = tuple(f"{member}/" for member in checkpoint.optimizer_members)
            others = [
                self._run.path / file.path
                for file in checkpoint.files
                if file.path in checkpoint.optimizer_members or file.path.startswith(inside)
            ]
            try:
                self.health[checkpoint.stamp] = averaging.check(
                    self._source(checkpoint), full=job.full, weights_key=job.weights_key, others=others
                )
            except OSError as error:
                problems.append(f"cannot read {checkpoint.name}: {error.strerror}")
        return Outcome(error="; ".join(problems))

    def _evaluate(self, job: Evaluate) -> Outcome:
        checkpoint = job.inputs[0]
        result = evaluate(job.evaluator, self._run.path / checkpoint.path)
        self.evaluations[job.evaluator.key(checkpoint.identity)] = result
        return Outcome(metrics=job.evaluator.named(result))

    def _slim(self, job: Slim) -> None:
        source = self._source(job.inputs[0])
        averaging.slim(source, Path(STAGED_COPY), weights_key=job.weights_key)
        status = source.lstat()
        os.utime(STAGED_COPY, ns=(status.st_atime_ns, status.st_mtime_ns))
        self._finalise(Path(STAGED_COPY))

    def _out(self, job: Combine) -> Path:
        directory = Path(self._order.shelf, self._order.staging) if self._order.shelf else Path()
        return directory / STAGED_OUTPUT / Path(job.output).name

    def _combine(self, job: Combine) -> Outcome:
        candidates = [
            Candidate(self._source(each), each.identity, each.step, each.metrics) for each in job.inputs
        ]
        outcome = AverageMaker(
            candidates,
            self._out(job),
            job.recipe,
            job.evaluator,
            self.evaluations,
            weights_key=job.weights_key,
            threads=self._order.threads,
            progress=self._progress,
        ).make()
        self._finalise(self._out(job))
        return outcome

    def _fold(self, job: Combine) -> Outcome:
        before = len(job.accumulator.folded) if job.accumulator else 0
        earlier = [f"{RUNNING}/{job.accumulator.file}"] if job.accumulator else []
        if any(not list(self._run.files(path)) for path in earlier):
            raise CkptdError(
                f"the accumulator {listed(earlier)} is gone: delete the .json beside it to start afresh"
            )
        accumulator = self._run.path / earlier[0] if earlier else None
        threads = self._order.threads
        if job.inputs:
            sources, shares = (
                list(map(self._source, job.inputs)),
                running_shares(job.recipe, before, len(job.inputs)),
            )
            staged = Path(STAGED_ACCUMULATOR)
            averaging.fold(
                accumulator,
                sources,
                shares,
                staged,
                weights_key=job.weights_key,
                threads=threads,
                progress=self._progress,
            )
            self._finalise(staged, *earlier)
            accumulator = staged
        metrics = {}
        if job.publish and accumulator:
            averaging.export(
                accumulator,
                self._source(job.newest),
                self._out(job),
                contents=job.recipe.contents,
                weights_key=job.weights_key,
                threads=threads,
            )
            if job.evaluator:
                metrics = job.evaluator.named(evaluate(job.evaluator, self._out(job)))
            self._finalise(self._out(job), *earlier)
        weights = running_weights(job.recipe, before + len(job.inputs))
        return Outcome(used=tuple(range(len(job.inputs))), weights=weights, metrics=metrics)
