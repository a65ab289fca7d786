"""Scores a checkpoint or an average with the user's `evaluate` command."""

import json
import os
from pathlib import Path

from ckptd.model.errors import CkptdError
from ckptd.model.jobs import BARE_SCORE, Evaluator
from ckptd.system.command import run_command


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
