"""Scores a checkpoint or an average with the user's `evaluate` command."""

import json
import os
from pathlib import Path

from ckptd.jobs.protocol import ActingDaemon, JobKind, Work
from ckptd.model.errors import CkptdError
from ckptd.model.jobs import (
    BARE_SCORE,
    Evaluate,
    Evaluator,
    Order,
    Outcome,
)
from ckptd.store.run_directory import RunDirectory
from ckptd.system.command import run_command


class EvaluateKind(JobKind[Evaluate]):
    def perform(self, work: Work, job: Evaluate) -> Outcome:
        result = evaluate(job.evaluator, work.run.locate(job.inputs[0].path))
        work.evaluations[job.evaluator.key(job.inputs[0].identity)] = result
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


def evaluate(evaluator: Evaluator, model: Path) -> dict[str, float]:
    # Absolute, so that a file's name can never read as an option.
    arguments = [each.replace("{checkpoint}", os.path.abspath(model)) for each in evaluator.command]
    line = run_command(arguments, evaluator.directory, evaluator.timeout)
    try:
        if not line.startswith("{"):
            return {BARE_SCORE: float(line)}
        scores = {
            name: float(value) for name, value in json.loads(line).items() if type(value) in (int, float)
        }
    except (ValueError, OverflowError, RecursionError):
        scores = {}
    if not scores:
        raise CkptdError(
            f"the last line that evaluate printed is {line[:200]!r}: "
            'print a number, or a JSON object such as {"val_loss": 0.41}'
        )
    return scores
