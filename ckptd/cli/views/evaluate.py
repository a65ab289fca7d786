"""What `ckptd eval` found, for a person."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table

from ckptd.api.evaluate.one_run import Evaluated, Row, RunSummary
from ckptd.cli.views.screen import prose, table, text
from ckptd.model.evaluation import CHECKPOINT
from ckptd.model.metric import Metric
from ckptd.model.text import counted, score_text, short
from ckptd.store.averages.score_files import TENSORBOARD

_MAX_METRICS = 6


def _by_step(rows: Sequence[Row], metric: Metric, is_ranked: bool) -> Table:
    """A column for each model. Where there are only checkpoints, the other metrics get columns too."""
    models = list(dict.fromkeys(each.model for each in rows))
    columns = {model: (model, metric) for model in models}
    if models == [CHECKPOINT]:
        others = (name for each in rows for name in each.metrics if name.casefold() != metric.name.casefold())
        metrics = [metric, *(Metric(name, False) for name in dict.fromkeys(others))]
        columns = {each.name: (CHECKPOINT, each) for each in metrics[:_MAX_METRICS]}
    scored = [each for each in rows if is_ranked and metric.ranks(each.metrics)]
    best = min(
        scored, key=lambda each: (metric.badness(metric.score(each.metrics) or 0), -each.step), default=None
    )
    # After a rewind, two checkpoints may have one step.
    lines: dict[tuple[int, int], dict[str, Row]] = {}
    seen: Counter[tuple[str, int]] = Counter()
    for each in rows:
        lines.setdefault((each.step, seen[each.model, each.step]), {})[each.model] = each
        seen[each.model, each.step] += 1
    shown = table("step", *columns, "", right=("step", *columns), wrap=columns)
    for (step, _), line in sorted(lines.items()):
        cells = (
            text(
                score_text(each.score(line[model].metrics)),
                "bold green" * (line[model] is best and each is metric),
            )
            if model in line
            else text("")
            for model, each in columns.values()
        )
        is_best = best is not None and line.get(best.model) is best
        shown.add_row(text(step), *cells, text(f"best: {best.model}" if best and is_best else "", "green"))
    return shown


def _run(run: RunSummary, rows: Sequence[Row]) -> Iterator[RenderableType]:
    metric = Metric.parse(run.by) if run.by else None
    if not (metric and any(metric.score(each.metrics) is not None for each in rows)):
        metric = None
    shown = metric or Metric(next(iter(rows[0].metrics)), False)
    direction = f", {'higher' if metric.maximize else 'lower'} is better" if metric else ""
    yield text(short(run.path), "bold cyan") + text(
        f"  {shown.name}{direction}; {counted(run.evaluations, 'new evaluation')}"
    )
    all_series = list(dict.fromkeys(each.series for each in rows))
    for series in all_series:
        if len(all_series) > 1:
            yield text(series, "italic")
        yield _by_step([each for each in rows if each.series == series], shown, metric is not None)
    if run.verdict:
        yield prose(text(run.verdict, "bold"))
    elif metric is None:
        yield prose(text(f"To compare them, add --by {shown.name}:min or --by {shown.name}:max."))
    if run.scores:
        yield text(f"Scores: {short(run.scores)}")
        yield text(f"Curves: tensorboard --logdir {shlex.quote(short(run.scores.with_name(TENSORBOARD)))}")


def evaluate_view(result: Evaluated) -> Iterator[RenderableType]:
    by_run = ((run, [each for each in result.rows if each.run == run.path]) for run in result.runs)
    for place, (run, rows) in enumerate(each for each in by_run if each[1]):
        if place:
            yield text("")
        yield from _run(run, rows)
    if winner := result.winner:
        row, metric = winner.row, Metric.parse(winner.by)
        yield text("")
        score = f"{metric.name} {score_text(metric.score(row.metrics))}"
        words = f"The best is {row.model} at step {row.step} of {short(row.run)}, with {score}. To export it:"
        yield prose(text(words, "bold"))
