"""Makes an average in staging, and publishes it. A running average also gets its new accumulator."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ckptd.averaging import AccumulatorError, together
from ckptd.jobs.average_maker import AverageMaker, Candidate
from ckptd.jobs.evaluate import scorer_for
from ckptd.jobs.protocol import ActingDaemon, JobKind, Work
from ckptd.jobs.scorer import ModelScorer
from ckptd.jobs.verify import check, reread
from ckptd.model.errors import CkptdError, explained
from ckptd.model.evaluation import Subject
from ckptd.model.jobs import Combine, Order, Outcome
from ckptd.model.layout import STATE
from ckptd.model.run import Checkpoint
from ckptd.model.stored import Accumulator, Folded, Manifest
from ckptd.store.averages import accumulators, outputs
from ckptd.store.averages.outputs import Occupant
from ckptd.store.averages.publishing import publish
from ckptd.store.files.run_directory import RunDirectory
from ckptd.store.staging import STAGED_ACCUMULATOR, STAGED_OUTPUT


class AverageKind(JobKind[Combine]):
    stages = True

    def perform(self, work: Work, job: Combine) -> Outcome:
        def verify(checkpoint: Checkpoint) -> str | None:
            """None where the next plan knows more, and may choose other inputs."""
            if checkpoint not in job.unverified:
                return reread(work, checkpoint, full=False)
            found = work.health[checkpoint.stamp] = check(work.run.locate, checkpoint, job.weights_key)
            return None if found.damage or found.non_finite else ""

        checks: list[Callable[[], Any]] = [partial(verify, each) for each in job.inputs]
        make: Callable[[], Outcome] = partial(self._make, work, job)
        if job.can_share_its_read:
            *results, made = together([*checks, make])
            checks, make = [each.result for each in results], made.result
        problems = [each() for each in checks]
        if damage := "; ".join(filter(None, problems)):
            return Outcome(error=damage, transient=True)
        return Outcome() if None in problems else make()

    def _make(self, work: Work, job: Combine) -> Outcome:
        order = work.order
        staging = Path(order.output_dir, order.staging) if order.output_dir else work.staging
        out = staging / STAGED_OUTPUT / Path(job.output).name
        # Any other average is scored by a job of its own, once it is published.
        scorer = scorer_for(work, job.evaluator) if job.evaluator and job.recipe.search else None
        maker = AverageMaker(
            [
                Candidate(work.source(each), each.identity, each.step, _on_one_scale(job, each))
                for each in job.inputs
            ],
            out,
            job.recipe,
            scorer,
            weights_key=job.weights_key,
            threads=order.threads,
            progress=work.progress,
        )
        if job.recipe.running:
            try:
                return self._fold(work, job, maker, out)
            except AccumulatorError as error:
                if job.accumulator is None:
                    raise
                return Outcome(accumulator_damage=explained(error))
        outcome = maker.make()
        work.finalise(out, *maker.made.also_read)
        return outcome

    def _fold(self, work: Work, job: Combine, maker: AverageMaker, out: Path) -> Outcome:
        stored = [f"{accumulators.RUNNING}/{job.accumulator.file}"] if job.accumulator else []
        if stored and not any(work.run.files(stored[0])):
            raise CkptdError(
                f"the accumulator {stored[0]} is gone: delete the .json beside it to start afresh"
            )
        accumulator = work.run.locate(stored[0]) if stored else None
        held = [each.step for each in job.accumulator.folded] if job.accumulator else []
        outcome = maker.fold(accumulator, held, work.staging / STAGED_ACCUMULATOR)
        if job.inputs:
            accumulator = work.staging / STAGED_ACCUMULATOR
            work.finalise(accumulator, *stored)
        if job.publish and accumulator:
            try:
                maker.export(accumulator, work.source(job.newest))
            except AccumulatorError:
                raise
            except CkptdError as error:
                # The fold counts all the same, or a failing export would hold its inputs for ever.
                return replace(outcome, error=explained(error))
            work.finalise(out, *stored, *maker.made.also_read)
        return replace(outcome, export=maker.made.export)

    def commit(
        self, daemon: ActingDaemon, run: RunDirectory, order: Order, job: Combine, outcome: Outcome
    ) -> None:
        if job.unverified and not (outcome.used or outcome.accumulator_damage):
            return
        if outcome.accumulator_damage:
            # With no accumulator, the next plan starts a new one from the checkpoints that are left.
            _keep_earlier(daemon, run, Path(job.output))
            accumulators.retire(run, job.accumulator_name)
            daemon.say(
                "warning",
                "running average starts afresh",
                output=job.output,
                reason=outcome.accumulator_damage,
            )
            return
        if job.keeps_earlier:
            _keep_earlier(daemon, run, Path(job.output))
        used = [job.inputs[position] for position in outcome.used]
        inputs = [Folded(each.name, each.step, each.identity, each.time) for each in used]
        if job.accumulator:
            inputs = [*job.accumulator.folded, *inputs]
        if job.recipe.running and used:
            record = Accumulator(file="", settings=job.folding, folded=tuple(inputs))
            staged = f"{order.staging}/{STAGED_ACCUMULATOR}"
            accumulators.commit(
                run, job.accumulator_name, staged, record, continued=job.accumulator is not None
            )
            daemon.say("debug", "fold", output=job.output, steps=[each.step for each in used])
        if outcome.error or not job.publish:
            return
        scores = {each.name: each.metrics for each in used}
        manifest = Manifest(
            inputs=tuple(each.name for each in inputs),
            steps=tuple(each.step for each in inputs),
            scores=tuple(scores.get(each.name, {}) for each in inputs),
            weights=outcome.weights,
            identities=tuple(each.identity for each in inputs),
            output="",
            created=time.time(),
            settings=job.settings,
            candidates=tuple(each.identity for each in job.inputs) if job.recipe.search else (),
            tried=outcome.tried,
            metrics=outcome.metrics,
            ordinal=job.ordinal,
            knows_roles=True,
            newest=max(each.time for each in job.reads),
            evaluated="",
            weights_key=job.weights_key,
            dtype=job.recipe.dtype,
            export=outcome.export,
        )
        scored: dict[str, object] = {"evaluating": True} if job.evaluator else {}
        if job.evaluator and outcome.metrics:
            key = job.evaluator.key_of_published(manifest)
            ModelScorer(job.evaluator, {}, run).place(key, Subject.of_average(job.series, job.name, manifest))
            manifest, scored = replace(manifest, evaluated=key), {"metrics": outcome.metrics}
        _publish(daemon, run, order, job, manifest)
        daemon.say("info", "average", output=job.output, steps=list(manifest.steps), **scored)


def _keep_earlier(daemon: ActingDaemon, run: RunDirectory, output: Path) -> None:
    with run.output_directory(output.parent) as place:
        if outputs.occupant(place, output.name) is Occupant.FROM_WATCH:
            copy = outputs.save_copy(place, output.name, link=True)
            reason = "the average starts anew, and the earlier one could not be made again"
            daemon.say(
                "warning", "earlier average kept", output=str(output), earlier=str(copy), reason=reason
            )


def _publish(daemon: ActingDaemon, run: RunDirectory, order: Order, job: Combine, manifest: Manifest) -> None:
    output = Path(job.output)
    with (
        run.output_directory(output.parent) as place,
        (place if order.output_dir else run).child(f"{order.staging}/{STAGED_OUTPUT}") as staging,
    ):
        aside = publish(
            staging,
            place,
            output.name,
            manifest,
            lambda found: found is Occupant.FROM_WATCH,
            older_than=min(each.time for each in job.reads),
            # The manifest holds scores, as the state does.
            closed=outputs.closed_like(run, STATE),
        )
    if aside:
        reason = "it is not the average that ckptd watch left there"
        daemon.say("warning", "set aside", output=job.output, now_at=str(aside), reason=reason)


def _on_one_scale(job: Combine, checkpoint: Checkpoint) -> dict[str, float]:
    """The trainer's scores, unless some input has only those of `evaluate`."""
    metric = job.recipe.metric
    is_mixed = metric is not None and any(metric.ranks(each.only_evaluated) for each in job.inputs)
    return checkpoint.evaluated if is_mixed else checkpoint.metrics
