"""The live view's table of runs."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from rich.text import Text

from ckptd.api.gone import best_gone
from ckptd.api.scoring import best_of, newest_of, published_scores, shown_metric, verdict_on
from ckptd.cli.live.past import Past
from ckptd.cli.views.screen import STATE_STYLES, text
from ckptd.cli.views.words import span, tail
from ckptd.model.metric import Metric
from ckptd.model.mirror import MirrorPlan
from ckptd.model.plan import AveragePlan, AverageState
from ckptd.model.text import printable, score_text, size_text, steps_text
from ckptd.policy.evaluations.curves import Comparison
from ckptd.survey.survey import Survey

# How far each running average has come, by its output.
Progress = Mapping[str, float | None]

_SPARK = 8
_LEAST_NAME = 14
# The columns that a narrow terminal loses, first to last.
_SPARE = ("saved", "freed", "trend", "used", "metric", "best step", "average", "kept", "averaging", "mirror")
_LEFT = ("metric", "trend", "average", "averaging", "mirror")
_VERDICT_STYLES = {True: "green", False: "yellow", None: "dim"}
_URGENCY = ("failed", "running", "due", "waiting", "current", "frozen")


class Row(NamedTuple):
    name: str
    survey: Survey
    past: Past
    # Another daemon acts on it, so this plan's removals do not happen.
    standing_by: bool = False


def sparkline(scores: Sequence[float], width: int, ascii_only: bool) -> str:
    """Each character is the mean of its share of the scores."""
    blocks = "_.-=+*#" if ascii_only else "▁▂▃▄▅▆▇█"
    count = min(width, len(scores))
    shares = (scores[at * len(scores) // count : (at + 1) * len(scores) // count] for at in range(count))
    # Scaled first, since the scores of a diverging run would overflow a sum.
    scale = max(map(abs, scores), default=0) or 1
    means = [fmean(score / scale for score in share) for share in shares]
    low, high = min(means, default=0), max(means, default=0)
    return "".join(blocks[round((mean - low) / (high - low or 1) * (len(blocks) - 1))] for mean in means)


def _scores(row: Row, metric: Metric) -> list[float]:
    by_step = {each.step or 0: metric.score(each.metrics) for each in row.past.removals if not each.slim}
    for each in row.survey.plan.run.checkpoints:
        if (score := metric.score(each.metrics)) is not None:
            by_step[each.step] = score
    return [score for _, score in sorted(by_step.items()) if score is not None and math.isfinite(score)]


def _state(average: AveragePlan, progress: Progress) -> str:
    return AverageState.RUNNING if str(average.output) in progress else average.state


def _state_or_bar(average: AveragePlan, progress: Progress, width: int, ascii_only: bool) -> Text:
    if (share := progress.get(str(average.output))) is None:
        return text(_state(average, progress), STATE_STYLES[_state(average, progress)])
    done, (full, empty) = round(share * width), "#-" if ascii_only else "━─"
    return text(full * done, "cyan") + text(empty * (width - done), "dim") + text(f"{share:4.0%}")


def _lag(mirror: MirrorPlan | None) -> Text:
    if mirror is None:
        return text("-")
    behind = len(mirror.waiting) + len(mirror.lacking)
    words = f"{behind} behind" if behind else "down" if mirror.error else "current"
    return text(words, "bold red" if mirror.error else "yellow" if behind else "green")


def _cells(row: Row, progress: Progress, spark: int, ascii_only: bool) -> dict[str, Text]:
    plan = row.survey.plan
    newest, metric = newest_of(plan.run), shown_metric(row.survey)
    best = best_of(row.survey, metric) if metric else None
    score = metric.score(best.metrics) if metric and best else None
    gone = best_gone(row.survey, row.past.removals, metric, score) if metric and best else None
    urgent = min(plan.averages, key=lambda each: _URGENCY.index(_state(each, progress)), default=None)
    return {
        "step": text(newest.step if newest else "-"),
        "saved": text(
            "done" if plan.activity.is_done else span(time.time() - newest.time) if newest else "-", "dim"
        ),
        "best step": text(best.step if best else "-") + text(" (better gone)" if gone else "", "yellow"),
        "metric": text(tail(metric.name, 16) if metric else "-", "dim"),
        "best": text(score_text(score), "bold"),
        "trend": text(sparkline(_scores(row, metric), spark, ascii_only) if metric else "", "magenta"),
        "kept": text(len(plan.decisions) - (0 if row.standing_by else len(plan.removals))),
        "used": text(size_text(plan.used - plan.trash)),
        "freed": text(size_text(freed) if (freed := row.past.freed(plan.run)) else "-"),
        "average": _state_or_bar(urgent, progress, 4, ascii_only) if urgent else text("-"),
        "mirror": _lag(plan.mirror),
    }


def _average_line(survey: Survey, average: AveragePlan, progress: Progress, ascii_only: bool) -> Text:
    note = "" if str(average.output) in progress else average.note
    detail = ", ".join(filter(None, (note, steps_text([each.step for each in average.inputs]))))
    state = _state_or_bar(average, progress, 16, ascii_only)
    scores = published_scores(survey, average.output)
    metric = shown_metric(survey)
    if metric and (score := metric.score(scores)) is not None:
        scores = {metric.name: score}
    scored = "".join(f"  {tail(name, 16)} {score_text(each)}" for name, each in list(scores.items())[:2])
    return text(f"  {average.output.name}  ") + state + text(scored, "bold") + text(f"  {detail}", "dim")


def _verdict_cell(verdict: Comparison | None) -> Text:
    if verdict is None or verdict.helps is None:
        return text("-")
    # With no score, since the column beside it has the trainer's, which is another scale.
    words = "helps" if verdict.helps else "no help"
    return text(words, _VERDICT_STYLES[verdict.helps])


def roomy_height(survey: Survey) -> int:
    """The most lines that a run takes where each average has its own."""
    return 1 + len(survey.plan.averages) + bool(survey.context.facts.evaluations)


def run_lines(
    rows: Sequence[Row], progress: Progress, width: int, *, roomy: bool, ascii_only: bool
) -> Iterator[Text]:
    """A header, and a line for each run. If `roomy`, each average gets a line of its own too."""
    cells = [_cells(row, progress, _SPARK * (2 if width >= 120 else 1), ascii_only) for row in rows]
    verdicts = [verdict_on(row.survey) for row in rows]
    if any(verdicts) and not roomy:
        cells = [
            each | {"averaging": _verdict_cell(verdict)}
            for each, verdict in zip(cells, verdicts, strict=True)
        ]
    gap = 2 if width >= 100 else 1
    widths = {key: max(len(key), *(each[key].cell_len for each in cells)) + gap for key in cells[0]}
    if roomy:
        del widths["average"]
    if not any(row.survey.plan.mirror for row in rows):
        del widths["mirror"]
    longest = max(len("run"), *(text(row.name).cell_len for row in rows))
    for spare in _SPARE:
        if sum(widths.values()) + min(longest, _LEAST_NAME) > width:
            widths.pop(spare, None)
    name_width = max(2, min(longest, width - sum(widths.values())))
    # What is left over goes between the columns.
    extra = min(1, (width - name_width - sum(widths.values())) // len(widths))

    def line(name: Text, values: Mapping[str, Text]) -> Text:
        name.align("left", name_width)
        for key, room in widths.items():
            values[key].align("left" if key in _LEFT else "right", room - gap)
            name += text(" " * (gap + extra)) + values[key]
        return name

    yield line(text("run", "dim"), {key: text(key, "dim") for key in widths})
    for row, values, verdict in zip(rows, cells, verdicts, strict=True):
        plan = row.survey.plan
        style = "bold red" if plan.diverged_at else "bold yellow" if plan.warnings else "bold cyan"
        yield line(text(tail(printable(row.name), name_width), style), values)
        if roomy:
            yield from (_average_line(row.survey, each, progress, ascii_only) for each in plan.averages)
            if verdict:
                yield text(f"  {verdict.brief}", _VERDICT_STYLES[verdict.helps])
