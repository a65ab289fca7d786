"""Takes in what a worker brought back: stores its facts, and publishes what it staged."""

import time
from pathlib import Path

from msgspec.structs import replace

from ckptd.daemon.run_log import RunLog
from ckptd.model.jobs import AnyJob, Archive, Capture, Combine, Evaluate, Order, Outcome
from ckptd.model.stored import Accumulator, Facts, Failure, Folded, Manifest
from ckptd.store import accumulators, captures, outputs
from ckptd.store.directory import Directory
from ckptd.store.staging import STAGED_ACCUMULATOR, STAGED_COPY

QUICK_RETRIES = 3
_QUICK_RETRY, _FIRST_BACKOFF, _MAX_BACKOFF, _MAX_BACKOFF_FOR_ROOM = 0.5, 5.0, 3600.0, 60.0


def with_failure(facts: Facts, job: AnyJob, outcome: Outcome) -> Facts:
    before = facts.failures.get(job.label)
    count = before.count + 1 if before and before.signature == job.signature else 1
    if transient := outcome.transient and count <= QUICK_RETRIES:
        delay = _QUICK_RETRY
    else:
        longest = _MAX_BACKOFF_FOR_ROOM if outcome.no_room else _MAX_BACKOFF
        delay = min(longest, _FIRST_BACKOFF * 2 ** min(count - 1, 20))
    failure = Failure(
        signature=job.signature,
        error=outcome.error,
        count=count,
        transient=transient,
        retry_at=time.time() + delay,
    )
    return replace(facts, failures=facts.failures | {job.label: failure})


def take_in(run: Directory, facts: Facts, order: Order, outcome: Outcome, log: RunLog) -> Facts:
    """The part of a job's success that is the daemon's. Slimming is a removal, and the controller's."""
    job = order.job
    if isinstance(job, Combine):
        _publish(run, order, job, outcome, log)
    elif isinstance(job, Capture):
        captured = captures.add(
            run, f"{order.staging}/{STAGED_COPY}", job.inputs[0], facts.captured.get(job.name)
        )
        log.say("info", "capture", file=str(run.path / job.name), number=captured.number)
        return replace(facts, captured=facts.captured | {job.name: captured})
    elif isinstance(job, Archive):
        return replace(facts, archived=facts.archived | {job.inputs[0].identity: outcome.archived})
    elif isinstance(job, Evaluate):
        log.say("info", "evaluate", **log.about(job.inputs[0]), metrics=outcome.metrics)
    return facts


def _publish(run: Directory, order: Order, job: Combine, outcome: Outcome, log: RunLog) -> None:
    output = Path(job.output)
    used = [job.inputs[position] for position in outcome.used]
    inputs = [Folded(each.name, each.step, each.identity, each.time) for each in used]
    if job.recipe.running:
        inputs = [*(job.accumulator.folded if job.accumulator else ()), *inputs]
    if job.recipe.running and used:
        if job.accumulator is None and job.accumulator_name in accumulators.read(run):
            _keep_earlier(run, output, log)
        record = Accumulator(file="", settings=job.folding, folded=tuple(inputs))
        staged = f"{order.staging}/{STAGED_ACCUMULATOR}"
        accumulators.commit(run, job.accumulator_name, staged, record, continued=job.accumulator is not None)
        log.say("debug", "fold", output=job.output, steps=[each.step for each in used])
    if not job.publish:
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
        newest=max(each.time for each in job.reads),
    )
    outputs.publish(run, order.staging, output, manifest)
    metrics = {"metrics": outcome.metrics} if outcome.metrics else {}
    log.say("info", "average", output=job.output, steps=list(manifest.steps), **metrics)


def _keep_earlier(run: Directory, output: Path, log: RunLog) -> None:
    """A new accumulator starts, and the inputs of the old average are gone. So that average stays too."""
    published = outputs.read(run, [output.parent]).get(output)
    if published and published.intact:
        copy = outputs.save_copy(run, output, link=True)
        log.say("warning", "running average restarts", output=str(output), earlier=str(copy))
