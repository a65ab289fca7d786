"""`plan --plot`: scores over steps, with the kept and averaged checkpoints marked."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckptd.cli.plan_view import by_series, shown_metrics
from ckptd.cli.words import tail
from ckptd.model.errors import CkptdError, UsageError
from ckptd.model.metric import Metric
from ckptd.model.report import CheckpointReport, Report, RunReport
from ckptd.model.text import install_hint, short

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_PANELS = 24
_LABEL = 44
_MARKS: dict[str, dict[str, Any]] = {
    "remove": {"marker": "x", "color": "#d55e00", "s": 22, "linewidths": 1},
    "keep": {"marker": "o", "color": "#0072b2", "s": 36},
    "averaged": {"marker": "o", "facecolors": "none", "edgecolors": "#009e73", "s": 170, "linewidths": 1.6},
}


def check_target(file: Path) -> None:
    """Refuse early what could not be drawn."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise CkptdError(f"for --plot, {install_hint('plot')}") from None
    # PGF would hand the labels to LaTeX.
    if file.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"}:
        raise UsageError(f"--plot {file}: the name must end in an image format, such as .png, .svg or .pdf")
    if not file.parent.is_dir() or (file.exists() and not file.is_file()):
        raise UsageError(f"--plot {file}: name a file in a directory that exists")


def _scored(checkpoints: Sequence[CheckpointReport], metric: Metric) -> dict[Path, tuple[int, float]]:
    scores = ((each, metric.score(each.metrics)) for each in checkpoints)
    return {
        each.path: (each.step, score) for each, score in scores if score is not None and math.isfinite(score)
    }


def _panel(axes: "Axes", run: RunReport, metric: Metric) -> None:
    from matplotlib.ticker import MaxNLocator

    for series in by_series(run).values():
        if line := _scored(series, metric).values():
            axes.plot(*zip(*line, strict=True), color="0.7", linewidth=1, zorder=1)
    points = _scored(run.checkpoints, metric)
    averaged = {path for average in run.averages for path in average.inputs}
    for label, style in _MARKS.items():
        marked = [
            each
            for each in run.checkpoints
            if (each.path in averaged if label == "averaged" else each.action == label)
        ]
        if scored := [points[each.path] for each in marked if each.path in points]:
            axes.scatter([step for step, _ in scored], [score for _, score in scored], label=label, **style)
        if steps := [each.step for each in marked if each.path not in points]:
            # With no score to stand at, they line the bottom edge.
            edge = axes.get_xaxis_transform()
            name = None if scored else label
            axes.scatter(steps, [0] * len(steps), transform=edge, clip_on=False, label=name, **style)
    first, last = run.checkpoints[0].step, run.checkpoints[-1].step
    margin = (last - first) / 25 or 1
    axes.set_xlim(first - margin, last + margin)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.set_title(tail(short(run.path), _LABEL))
    axes.set_xlabel("step" if len(points) == len(run.checkpoints) else "step (on the axis: no score)")
    axes.set_ylabel(f"{tail(metric.name, _LABEL)} ({'higher' if metric.maximize else 'lower'} is better)")
    axes.margins(y=0.1)
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right" if metric.maximize else "upper right")


def draw(report: Report, file: Path) -> None:
    """One panel for each run and metric."""
    import matplotlib
    from matplotlib.figure import Figure

    panels = [
        (run, metric)
        for run in report.runs
        for metric in shown_metrics(run)
        if _scored(run.checkpoints, metric)
    ]
    if not panels:
        raise CkptdError("no checkpoint has a score, so nothing was plotted: name a metric with --best-by")
    if len(panels) > MAX_PANELS:
        raise UsageError(f"--plot draws at most {MAX_PANELS} panels, not {len(panels)}: name fewer runs")
    columns = min(3, math.ceil(math.sqrt(len(panels))))
    rows = math.ceil(len(panels) / columns)
    with (
        matplotlib.rc_context(
            {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}
        ),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((6.4 * columns, 4 * rows), dpi=120, layout="constrained")
        for place, (run, metric) in enumerate(panels, 1):
            _panel(figure.add_subplot(rows, columns, place), run, metric)
        figure.savefig(file)
