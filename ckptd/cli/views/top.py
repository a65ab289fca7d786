"""A ranking of runs, for a person."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import RenderableType
from rich.text import Text

from ckptd.api.top import Top, TopRow
from ckptd.cli.views.screen import prose, table, text, warning
from ckptd.cli.views.words import below, run_name, tail
from ckptd.model.metric import Metric
from ckptd.model.sweep import Param
from ckptd.model.text import listed, score_text, size_text

_MOST_PARAMS = 6
_WIDEST_VALUE = 24


def _value(value: Param) -> str:
    return f"{value:.4g}" if isinstance(value, float) else tail(str(value), _WIDEST_VALUE)


def _model(row: TopRow) -> Text:
    if row.path:
        return text(below(Path(row.path), Path(row.run)))
    if row.gone and row.gone.mirror and not row.gone.restorable:
        return text("in the mirror", "dim")
    return text(("in the trash" if row.gone.restorable else "gone") if row.gone else "no score", "dim")


def _name(row: TopRow, roots: Sequence[Path]) -> str:
    names = [run_name(Path(part), roots) for part in row.parts]
    return " + ".join([names[0], *map(os.path.basename, names[1:])])


def top_view(top: Top, roots: Sequence[Path], in_full: bool) -> Iterator[RenderableType]:
    metric = Metric.parse(top.metric).name
    keys = list(dict.fromkeys(key for row in top.rows for key in row.params))
    # A setting that many runs have, with many values, is most likely what the sweep is about.
    keys.sort(key=lambda key: -len({row.params[key] for row in top.rows if key in row.params}))
    shown = keys if in_full else keys[:_MOST_PARAMS]
    numbers = ("#", metric, "step", "disk")
    rows = table(
        "#", "run", metric, "step", "model", *shown, "disk", right=numbers, wrap=("run", "model", *shown)
    )
    for place, row in enumerate(top.rows, 1):
        rows.add_row(
            text("-" if row.score is None else place),
            text(_name(row, roots), "cyan"),
            text(score_text(row.score), "bold"),
            text("-" if row.step is None else row.step),
            _model(row),
            *(text(_value(row.params[key]) if key in row.params else "-") for key in shown),
            text(size_text(row.used_bytes)),
        )
    yield rows
    if hidden := keys[len(shown) :]:
        yield prose(text(f"These differ too, and -v shows them: {listed(hidden)}", "dim"))
    for row in top.rows:
        if row.path and row.gone:
            yield prose(text(f"{_name(row, roots)}: {row.gone.words(metric)}", "yellow"))
    yield from map(warning, top.warnings)
