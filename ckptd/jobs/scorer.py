"""Runs the user's evaluation command, at most once for each model."""

import json
import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from ckptd.model.errors import CkptdError
from ckptd.model.evaluation import Evaluation, Subject
from ckptd.model.jobs import BARE_SCORE, Evaluator
from ckptd.store import evaluations
from ckptd.store.files.directory import Directory
from ckptd.system.command import run_command


class ModelScorer:
    """Looks a model up in the run's records, and otherwise evaluates it and adds to them."""

    def __init__(
        self,
        evaluator: Evaluator,
        known: dict[str, dict[str, float]],
        run: Directory | None = None,
        *,
        by: str = "",
        again: bool = False,
    ) -> None:
        """`known` has results by key, and gets the new ones. With `again`, stored ones do not count."""
        self.evaluator = evaluator
        self.known = known
        # How often the command has been run.
        self.calls = 0
        # Says whether the files that the model is made of are still those that its key stands for.
        self.is_unchanged: Callable[[], bool] = lambda: True
        self._run, self._by, self._again = run, by, again
        self._reader, self._lines_read = evaluations.EvaluationReader(), 0
        # The latest record of each subject, and the last one that has a subject.
        self._placed: dict[Subject, Evaluation] = {}
        self._last: Evaluation | None = None

    def knows(self, key: str) -> bool:
        lines = self._reader.read(self._run) if self._run else ()
        for each in lines[self._lines_read :]:
            if each.subject:
                self._placed[each.subject] = self._last = each
            if each.command == self.evaluator.command and not self._again:
                self.known[each.key] = each.result
        self._lines_read = len(lines)
        return key in self.known

    def result(self, key: str, model: Callable[[], Path], subject: Subject | None = None) -> dict[str, float]:
        """What the command printed. `model` is called only if the command has to be run."""
        if not self.knows(key):
            with evaluations.evaluating(self._run, key) if self._run else nullcontext():
                # Another process may have evaluated it while this one waited.
                if not self.knows(key):
                    path = model()
                    self.calls += 1
                    result = evaluate(self.evaluator, path)
                    if not self.is_unchanged():
                        raise CkptdError("the model changed or vanished while it was evaluated")
                    self.known[key] = result
                    self._append(self._record(key, subject))
                    return result
        if subject:
            self.place(key, subject)
        return self.known[key]

    def place(self, key: str, subject: Subject) -> None:
        """Put a known result on a curve. This also makes the command the run's latest again."""
        if not self.knows(key):
            return
        record, last = self._record(key, subject), self._last
        if last is None or last.command != record.command or self._placed.get(subject) != record:
            self._append(record)

    def _record(self, key: str, subject: Subject | None) -> Evaluation:
        return Evaluation(
            key=key,
            command=self.evaluator.command,
            result=self.known[key],
            metric=self.evaluator.metric,
            by=self._by,
            subject=subject,
        )

    def _append(self, record: Evaluation) -> None:
        if self._run:
            evaluations.append(self._run, record)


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
