"""Scores a checkpoint or a published average with the user's `evaluate` command."""

from pathlib import Path

from msgspec.structs import replace

from ckptd.jobs.protocol import ActingDaemon, JobKind, Work
from ckptd.jobs.scorer import ModelScorer
from ckptd.model.evaluation import Subject
from ckptd.model.jobs import Evaluate, EvaluateAverage, Evaluator, Order, Outcome
from ckptd.model.run import stamp_of
from ckptd.store.averages import outputs
from ckptd.store.files.directory import Directory
from ckptd.store.files.run_directory import RunDirectory
from ckptd.store.staging import STAGED_OUTPUT


def scorer_for(work: Work, evaluator: Evaluator) -> ModelScorer:
    scorer, files = ModelScorer(evaluator, {}, work.run), work.order.job.reads
    scorer.is_unchanged = lambda: all(work.run.has(file) for each in files for file in each.files)
    return scorer


class EvaluateKind(JobKind[Evaluate]):
    def perform(self, work: Work, job: Evaluate) -> Outcome:
        checkpoint = job.inputs[0]
        result = scorer_for(work, job.evaluator).result(
            job.evaluator.key(checkpoint.identity),
            lambda: work.run.locate(checkpoint.path),
            Subject.of_checkpoint(job.of_series, checkpoint),
        )
        return Outcome(metrics=job.evaluator.named(result))

    def commit(
        self, daemon: ActingDaemon, run: RunDirectory, order: Order, job: Evaluate, outcome: Outcome
    ) -> None:
        scored = job.inputs[0]
        daemon.say(
            "info",
            "evaluate",
            checkpoint=str(run.locate(scored.path)),
            step=scored.step,
            metrics=outcome.metrics,
        )


class EvaluateAverageKind(JobKind[EvaluateAverage]):
    stages = True

    def perform(self, work: Work, job: EvaluateAverage) -> Outcome:
        """It scores the version that is in place when it starts, which may be hours after it was planned."""
        output, order = Path(job.output), work.order
        replaced = Outcome(error=f"{output.name} was replaced while it was read", transient=True)
        with work.run.output_directory(output.parent) as place:
            if (manifest := outputs.manifest_of(place, output.name)) is None:
                return replaced
            with (place if order.output_dir else work.run).child(
                f"{order.staging}/{STAGED_OUTPUT}"
            ) as staging:
                source = staging if _link(place, output.name, staging) else place
                scorer = scorer_for(work, job.evaluator)
                scorer.is_unchanged = lambda: stamp_of(source.files(output.name)) == manifest.output
                if not scorer.is_unchanged():
                    return replaced
                result = scorer.result(
                    job.evaluator.key_of_published(manifest),
                    lambda: source.path / output.name,
                    Subject.of_average(job.series, job.name, manifest),
                )
        return Outcome(metrics=job.evaluator.named(result), steps=manifest.steps)

    def commit(
        self, daemon: ActingDaemon, run: RunDirectory, order: Order, job: EvaluateAverage, outcome: Outcome
    ) -> None:
        output = Path(job.output)
        daemon.say(
            "info", "average evaluated", output=job.output, steps=list(outcome.steps), metrics=outcome.metrics
        )
        with run.output_directory(output.parent) as place:
            manifest, files = outputs.manifest_of(place, output.name), list(place.files(output.name))
            if manifest is None or stamp_of(files) != manifest.output:
                return
            # A newer average may have taken its place meanwhile, and must not get these scores.
            key, scores = job.evaluator.key_of_published(manifest), {}
            if (scorer := ModelScorer(job.evaluator, {}, run)).knows(key):
                manifest = replace(manifest, metrics=job.evaluator.named(scorer.known[key]), evaluated=key)
                file, scores = f"{output.name}.json", {"metrics": manifest.metrics}
                outputs.write_manifest(place, file, manifest, files, outputs.closed_like(place, file))
        daemon.say("debug", "average ready", output=job.output, steps=list(manifest.steps), **scores)


def _link(place: Directory, name: str, staging: Directory) -> bool:
    """Hard links keep this version whole while newer ones are published. False if none can be made."""
    try:
        for file in list(place.files(name)):
            place.link(file.path, staging, file.path)
    except OSError:
        return False
    return True
