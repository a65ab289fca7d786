"""The table with which a search ends: what it tried, beside the last and the best checkpoint."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from ckptd.cli.views.screen import table, text
from ckptd.model.metric import Metric
from ckptd.model.stored import Manifest
from ckptd.model.text import listed, score_text, short
from ckptd.policy.evaluations.curves import told_apart


def _inputs(paths: Sequence[str], runs: Sequence[str], steps: Sequence[int]) -> str:
    """A file that belongs to no run has no step."""
    by_run: dict[str, list[int]] = {}
    for run, step in zip(runs, steps, strict=True):
        by_run.setdefault(run, []).append(step)
    words = [
        f"{short(run)} step{'s' * (len(own) > 1)} {listed(own, len(own))}"
        for run, own in by_run.items()
        if run
    ]
    return "; ".join([*words, *(short(path) for path, run in zip(paths, runs, strict=True) if not run)])


def search_view(manifest: Manifest, metric: Metric) -> Iterator[RenderableType]:
    rows = table("model", metric.name, "inputs", right=[metric.name], wrap=["inputs"])
    chosen = [each for each in manifest.tried if each.accepted][-1]
    for trial in manifest.tried:
        cells = (
            "result" if trial is chosen else "tried",
            score_text(trial.score),
            _inputs(trial.inputs, trial.runs, trial.steps),
        )
        rows.add_row(*(text(cell, "bold" * (trial is chosen)) for cell in cells))
    for each in manifest.compared:
        note = f" (the trainer's score is {score_text(each.logged)})" * (
            each.score is None and each.logged is not None
        )
        inputs = _inputs([each.path], [each.run], [each.step]) + note
        rows.add_row(*map(text, (f"{each.role} checkpoint", score_text(each.score), inputs)))
    yield rows


def shortfall(manifest: Manifest, metric: Metric) -> str:
    """Says which of the checkpoints the result is worse than. Empty if there is none."""
    score = [each.score for each in manifest.tried if each.accepted][-1]
    if score is None:
        return f"the result has no finite {metric.name}"
    better = [
        f"the {each.role} checkpoint ({told_apart(each.score, score)[0]})"
        for each in manifest.compared
        if each.score is not None and metric.badness(each.score) < metric.badness(score)
    ]
    return f"the result ({metric.name} {score_text(score)}) is worse than {' and '.join(better)}" * bool(
        better
    )
