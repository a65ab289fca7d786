"""A run's evaluated models as curves over its steps, and what they say about averaging."""

import math
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct

from ckptd.config.policy import Policy
from ckptd.model.context import Context
from ckptd.model.errors import UsageError
from ckptd.model.evaluation import CHECKPOINT, Point, Subject
from ckptd.model.metric import Metric
from ckptd.model.run import Run
from ckptd.model.text import score_text
from ckptd.policy.evaluations.commands import Commands
from ckptd.policy.ranking import likely_metric, ranked

_MAX_DIGITS = 17


def points_of(run: Run, context: Context, policy: Policy) -> list[Point]:
    """Also those of models that are gone, but none that a rewind has left behind. `run` is the plan's.

    They are in order of series, model and step, with the checkpoints before the averages.
    """
    if not context.facts.evaluations:
        return []
    commands, current = Commands(run, context, policy), [each for each in run.series if not each.superseded]
    by_subject: dict[Subject, dict[str, float]] = {}
    for record in context.evaluations:
        if record.subject:
            # The latest comes last.
            scores = by_subject.pop(record.subject, {})
            by_subject[record.subject] = scores | commands.scores_from(record)
    left = {
        (series.key, each.step, each.time)
        for series in run.series
        if series.superseded
        for each in series.checkpoints
    }
    rewinds = {series.key: series.rewinds for series in current}
    points = {
        (subject.series, subject.model, subject.step): Point(subject, scores)
        for subject, scores in by_subject.items()
        if scores
        and subject.saved > (context.facts.emptied_at or -math.inf)
        and (subject.series, subject.step, subject.saved) not in left
        and not any(each.leaves(subject.step, subject.saved) for each in rewinds.get(subject.series, ()))
    }
    # What is on disk has the last word, since a checkpoint may have been overwritten since it was scored.
    for series in current:
        for each in series.checkpoints:
            points.pop((series.key, CHECKPOINT, each.step), None)
        for each in series.checkpoints:
            if each.evaluated:
                subject = Subject.of_checkpoint(series.key, each)
                points[series.key, CHECKPOINT, each.step] = Point(subject, each.evaluated)
    return [points[key] for key in sorted(points, key=lambda key: (key[0], key[1] != CHECKPOINT, *key[1:]))]


def curve_name(run: Run, subject: Subject) -> str:
    """As in an average's file name, the series comes first where the run has several."""
    labels = {each.key: each.label for each in run.series if not each.superseded}
    is_only = labels.keys() <= {subject.series}
    return subject.model if is_only else f"{labels.get(subject.series, subject.series)}.{subject.model}"


def by_name(run: Run, points: Sequence[Point]) -> dict[str, list[Point]]:
    found: dict[str, list[Point]] = {}
    for each in points:
        found.setdefault(curve_name(run, each.subject), []).append(each)
    return found


def metric_of(points: Sequence[Point], context: Context, policy: Policy) -> Metric | None:
    """The metric to compare by: one that the user has named, or else one whose direction is known."""
    scores = {name: score for each in points for name, score in each.metrics.items()}
    named = list(policy.wanted_metrics)
    for text in dict.fromkeys(each.by for each in reversed(context.evaluations) if each.by):
        with suppress(UsageError):
            named.append(Metric.parse(text))
    return next((each for each in named if each.score(scores) is not None), None) or likely_metric(scores)


class Comparison(Struct, frozen=True):
    """Whether the best average beats the best checkpoint."""

    # None if that cannot be told yet.
    helps: bool | None
    # The best average's.
    score: float
    text: str
    # The same for a narrow terminal.
    brief: str


def verdict(run: Run, points: Sequence[Point], metric: Metric | None) -> Comparison | None:
    """None if no average has a score. Only evaluations are compared, and never the trainer's scores."""
    if metric is None:
        return None
    scores = [(each.subject, metric.score(each.metrics)) for each in points]
    order = sorted(
        ((subject, score) for subject, score in scores if score is not None),
        key=lambda each: (metric.badness(each[1]), -each[0].step),
    )
    # The average of one checkpoint is that checkpoint.
    averages = [each for each in order if each[0].model != CHECKPOINT and each[0].inputs > 1]
    if not averages:
        return None
    average, score = averages[0]
    own = [each for series in run.series if series.key == average.series for each in series.checkpoints]
    singles = [each for each in order if each[0].model == CHECKPOINT and each[0].series == average.series]
    name = f"{curve_name(run, average)} at step {average.step}"
    evaluated = {subject.step for subject, _ in singles}
    if not singles or any(each.step not in evaluated for each in ranked(own, metric)[:1]):
        text = (
            f"Whether averaging helps is not known yet: {name} has {metric.name} {score_text(score)}, "
            "and the same command has not scored the best checkpoint."
        )
        return Comparison(None, score, text, "not known yet whether averaging helps")
    checkpoint, to_beat = singles[0]
    helps = metric.badness(score) < metric.badness(to_beat)
    does = "helps" if helps else "does not help"
    shown, shown_to_beat = told_apart(score, to_beat)
    text = (
        f"Averaging {does} this run: the best average ({name}) has "
        f"{metric.name} {shown}, and the best checkpoint (step {checkpoint.step}) has {shown_to_beat}."
    )
    at_step = {subject.step: metric.badness(each) for subject, each in singles}
    wins = [
        metric.badness(each) < at_step[subject.step]
        for subject, each in averages
        if (subject.series, subject.model) == (average.series, average.model) and subject.step in at_step
    ]
    if len(wins) > 1:
        text += f" {average.model} beats the newest checkpoint at {sum(wins)} of {len(wins)} steps."
    brief = f"averaging {does}: {curve_name(run, average)} {shown}, best checkpoint {shown_to_beat}"
    return Comparison(helps, score, text, brief)


def told_apart(first: float, second: float) -> tuple[str, str]:
    """Two scores, with more digits than usual if they would otherwise look equal."""
    texts = score_text(first), score_text(second)
    for digits in range(6, _MAX_DIGITS + 1):
        if texts[0] != texts[1] or first == second:
            break
        texts = f"{first:.{digits}g}", f"{second:.{digits}g}"
    return texts
