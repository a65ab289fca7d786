"""Makes one average by its recipe: a plain mean, a search for the best inputs, or a running average."""

import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ckptd import averaging
from ckptd.averaging.operations import Made
from ckptd.averaging.schemes import running_shares, running_weights, weights_for
from ckptd.jobs.scorer import ModelScorer
from ckptd.model.errors import CkptdError
from ckptd.model.jobs import Outcome, Recipe
from ckptd.model.metric import Metric
from ckptd.model.run import Output
from ckptd.model.stored import Trial
from ckptd.model.text import listed
from ckptd.policy.averages.planning import MAX_FOLDS

Progress = Callable[[int, int], None]
Choice = tuple[int, ...]

_STAGED_BEFORE = 60.0


class Candidate(NamedTuple):
    source: Path
    identity: str
    step: int
    metrics: dict[str, float]
    # What its scores were read from. A manifest that repeats them is no more readable than these.
    score_sources: tuple[Path, ...] = ()
    # What tells its series from those of the other candidates, where a user brought them together.
    origin: str | None = None
    # Set by a command, for a checkpoint that belongs to a run.
    run: Path | None = None
    output: Output = "native"


class AverageMaker:
    """Writes averages of some of the candidates, oldest first, and has them evaluated once each."""

    def __init__(
        self,
        candidates: Sequence[Candidate],
        out: Path,
        recipe: Recipe,
        scorer: ModelScorer | None,
        *,
        weights_key: Sequence[str],
        threads: int,
        progress: Progress | None,
    ) -> None:
        self._candidates = candidates
        self._out, self._unfinished = out, out.with_name(".unfinished")
        self._recipe = recipe
        self._scorer = scorer
        self._weights_key, self._threads, self._progress = weights_key, threads, progress
        self._written: Choice | None = None
        self._tried: list[Trial] = []
        # What is known of the average that is at `out`.
        self.made = Made()

    def make(self) -> Outcome:
        """Leaves the average at `out`."""
        chosen = tuple(range(len(self._candidates)))
        if metric := self._recipe.metric:
            chosen = self._greedy(metric) if self._recipe.search == "greedy" else self._window(metric)
        metrics = self._scores(chosen) if self._scorer else {}
        self._write(chosen)
        return Outcome(
            used=chosen,
            weights=tuple(self._weights(chosen)),
            tried=tuple(self._tried),
            metrics=metrics,
            export=self.made.export,
        )

    def fold(self, earlier: Path | None, held: Sequence[int], accumulator: Path) -> Outcome:
        """Write `accumulator`: the candidates folded into the `earlier` one, which has `held` steps."""
        scheme = [*held, *(each.step for each in self._candidates)], self._recipe.decay, self._recipe.gamma
        shares = running_shares(*scheme)[len(held) :]
        sources, folded = [each.source for each in self._candidates], accumulator.with_name("folded")
        for start in range(0, len(sources), MAX_FOLDS):
            batch = slice(start, start + MAX_FOLDS)
            averaging.fold(
                accumulator if start else earlier,
                sources[batch],
                shares[batch],
                folded,
                weights_key=self._weights_key,
                threads=self._threads,
                uncached=self._scorer is None,
                progress=self._progress,
            )
            folded.replace(accumulator)
        return Outcome(used=tuple(range(len(sources))), weights=tuple(running_weights(*scheme)))

    def export(self, accumulator: Path, newest: Path) -> dict[str, float]:
        """Leaves the accumulator's average at `out`, in the structure of `newest`. Returns its scores."""
        self.made = averaging.export(
            accumulator,
            newest,
            self._unfinished,
            contents=self._recipe.contents,
            export=self._recipe.export,
            weights_key=self._weights_key,
            threads=self._threads,
            uncached=self._scorer is None,
        )
        self._name_output(newest)
        return (
            self._scorer.evaluator.named(self._scorer.result(self.key(), lambda: self._out))
            if self._scorer
            else {}
        )

    def key(self, chosen: Choice | None = None) -> str:
        """Where the scores of the average of these candidates, or of all of them, are stored."""
        assert self._scorer is not None
        chosen = chosen or tuple(range(len(self._candidates)))
        identities = [self._candidates[position].identity for position in chosen]
        return self._scorer.evaluator.key_of_average(
            identities, self._weights(chosen), self._weights_key, self._recipe.dtype
        )

    def write(self) -> Path:
        """Leaves the average of all the candidates at `out`, and returns that."""
        return self._write(tuple(range(len(self._candidates))))

    def discard(self) -> None:
        """Delete the average, and what a failure has left of one."""
        self._written = None
        for path in (self._out, self._unfinished):
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)

    def _weights(self, chosen: Choice) -> list[float]:
        if self._recipe.running:
            steps = [self._candidates[position].step for position in chosen]
            return running_weights(steps, self._recipe.decay, self._recipe.gamma)
        return weights_for(self._recipe.weights, len(chosen), self._recipe.decay)

    def _write(self, chosen: Choice) -> Path:
        if self._written == chosen:
            return self._out
        self.discard()
        origins = {self._candidates[position].origin for position in chosen}
        self.made = averaging.average(
            [self._candidates[position].source for position in chosen],
            self._unfinished,
            weights=self._weights(chosen),
            named=None not in origins,
            several_runs=len(origins) > 1,
            contents=self._recipe.contents,
            export=self._recipe.export,
            weights_key=self._weights_key,
            threads=self._threads,
            uncached=self._scorer is None,
            progress=self._progress,
        )
        self._name_output(self._candidates[chosen[0]].source)
        self._written = chosen
        return self._out

    def _name_output(self, source: Path) -> None:
        """A script that resumes from the newest `*.pt` below the run must not find it there meanwhile."""
        status = self._unfinished.stat()
        earlier = (source if source.exists() else source.parent).stat().st_mtime - _STAGED_BEFORE
        os.utime(self._unfinished, (status.st_atime, earlier))
        self._unfinished.rename(self._out)

    def _scores(self, chosen: Choice) -> dict[str, float]:
        assert self._scorer is not None
        result = self._scorer.result(self.key(chosen), lambda: self._write(chosen))
        return self._scorer.evaluator.named(result, self._recipe.metric)

    def _score(self, chosen: Choice, metric: Metric) -> float:
        scores = self._scores(chosen)
        if (score := metric.score(scores)) is None:
            raise CkptdError(
                f"evaluate printed {listed(scores)}, but no {metric.name}: set `by` to one of them"
            )
        return score

    def _try(self, chosen: Choice, metric: Metric, to_match: float | None) -> float | None:
        """The score of this choice, unless it is worse."""
        score = self._score(chosen, metric)
        accepted = to_match is None or metric.badness(score) <= metric.badness(to_match)
        members = [self._candidates[position] for position in chosen]
        # The daemon's candidates are all of one series, so their steps say enough.
        named = [each for each in members if each.run or each.origin]
        self._tried.append(
            Trial(
                tuple(each.step for each in members),
                score if abs(score) < float("inf") else None,
                accepted,
                tuple(str(each.source) for each in named),
                tuple(str(each.run or "") for each in named),
            )
        )
        return score if accepted else None

    def _greedy(self, metric: Metric) -> Choice:
        """Model soups (arXiv 2203.05482). The best candidate is evaluated too, so that like meets like."""

        # Scores from elsewhere order the candidates only if all have one.
        are_scored = all(metric.score(each.metrics) is not None for each in self._candidates)

        def rank(position: int) -> tuple[tuple[bool, float], int]:
            score = metric.score(self._candidates[position].metrics) if are_scored else None
            return metric.badness(self._score((position,), metric) if score is None else score), -position

        soup: Choice = ()
        best = None
        for position in sorted(range(len(self._candidates)), key=rank)[: self._recipe.max_evaluations]:
            chosen = tuple(sorted((*soup, position)))
            if (score := self._try(chosen, metric, best)) is not None:
                soup, best = chosen, score
        return soup

    def _window(self, metric: Metric) -> Choice:
        """The last N that scores best. Of two equal ones the wider wins."""
        count = len(self._candidates)
        window: Choice = ()
        best = None
        for size in range(min(self._recipe.min_count, count), count + 1)[: self._recipe.max_evaluations]:
            chosen = tuple(range(count - size, count))
            if (score := self._try(chosen, metric, best)) is not None:
                window, best = chosen, score
        return window
