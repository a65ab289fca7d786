"""Takes in what a worker brought back: stores its findings, and publishes what it staged."""

import time
from pathlib import Path

from msgspec.structs import replace

from ckptd.daemon.announcer import Announcer
from ckptd.model.jobs import AnyJob, Archive, Capture, Combine, Evaluate, Order, Outcome
from ckptd.model.stored import Accumulator, Failure, Findings, Folded, Manifest
from ckptd.store import accumulators, captures, outputs
from ckptd.store.directory import Directory
from ckptd.store.staging import STAGED_ACCUMULATOR, STAGED_COPY

QUICK_RETRIES = 3
_QUICK_RETRY, _FIRST_BACKOFF, _MAX_BACKOFF, _MAX_BACKOFF_FOR_ROOM = 0.5, 5.0, 3600.0, 60.0


def with_failure(findings: Findings, job: AnyJob, outcome: Outcome) -> Findings:
    before = findings.failures.get(job.label)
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
    return replace(findings, failures=findings.failures | {job.label: failure})


def take_in(
    run: Directory, findings: Findings, order: Order, outcome: Outcome, announcer: Announcer
) -> Findings:
    """The part of a job's success that is the daemon's. Slimming is a removal, and the keeper's."""
    job = order.job
    if isinstance(job, Combine):
        _publish(run, order, job, outcome, announcer)
    elif isinstance(job, Capture):
        captured = captures.add(
            run, f"{order.staging}/{STAGED_COPY}", job.inputs[0], findings.captured.get(job.name)
        )
        announcer.say("info", "capture", file=str(run.path / job.name), number=captured.number)
        return replace(findings, captured=findings.captured | {job.name: captured})
    elif isinstance(job, Archive):
        return replace(findings, archived=findings.archived | {job.inputs[0].identity: outcome.archived})
    elif isinstance(job, Evaluate):
        announcer.say("info", "evaluate", **announcer.about(job.inputs[0]), metrics=outcome.metrics)
    return findings


def _publish(run: Directory, order: Order, job: Combine, outcome: Outcome, announcer: Announcer) -> None:
    output = Path(job.output)
    used = [job.inputs[position] for position in outcome.used]
    inputs = [Folded(each.name, each.step, each.identity, each.time) for each in used]
    if job.recipe.running:
        inputs = [*(job.accumulator.folded if job.accumulator else ()), *inputs]
    if job.recipe.running and used:
        if job.accumulator is None and job.accumulator_name in accumulators.read(run):
            _keep_earlier(run, output, announcer)
        record = Accumulator(file="", settings=job.folding, folded=tuple(inputs))
        staged = f"{order.staging}/{STAGED_ACCUMULATOR}"
        accumulators.commit(run, job.accumulator_name, staged, record, continued=job.accumulator is not None)
        announcer.say("debug", "fold", output=job.output, steps=[each.step for each in used])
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
    announcer.say("info", "average", output=job.output, steps=list(manifest.steps), **metrics)


def _keep_earlier(run: Directory, output: Path, announcer: Announcer) -> None:
    """A new accumulator starts, and the inputs of the old average are gone. So that average stays too."""
    published = outputs.read(run, [output.parent]).get(output)
    if published and published.intact:
        copy = outputs.save_copy(run, output, link=True)
        announcer.say("warning", "running average restarts", output=str(output), earlier=str(copy))
