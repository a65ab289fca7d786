"""Notices a metric that would be ranked backwards, because its name says the opposite of its values."""

import re
from collections.abc import Sequence

from ckptd.model.metric import Metric
from ckptd.scores.saves import KnownSave


def why_backwards(
    metric: Metric, saves: Sequence[KnownSave], scores: Sequence[float], *, is_logged: bool
) -> str:
    """A warning, or nothing if the direction is beyond doubt. `is_logged` says the scores are a log's."""
    name = metric.name
    if not scores or not metric.has_usual_direction:
        return ""
    opposite = f"{name}:{'min' if metric.maximize else 'max'}"
    for save in saves if not metric.maximize else ():
        for key, meaning in save.clues.maximized.items():
            if key.casefold() == name.casefold():
                what = f"holds {meaning}" if meaning else "is maximised by the trainer"
                return f"{name} in {save.checkpoint.name} {what}, so higher is better: rank by {opposite}"
    if metric.is_contradicted_by(scores):
        sign = "below" if max(scores) <= 0 else "above"
        return (
            f"{name} is {sign} zero throughout, which goes against its name, so it may be negated or not: "
            f"if {'lower' if metric.maximize else 'higher'} is better, rank by {opposite}"
        )
    # ignite keeps the highest scores, so its users negate a loss, and the name of the file does not say so.
    form = re.compile(rf"(?i)_\d+_{re.escape(name)}=-")
    is_named = not is_logged and all(metric.score(save.own) is None for save in saves)
    if is_named and not metric.maximize and max(scores) < 0 and form.search(saves[-1].checkpoint.name):
        return (
            f"{name} in {saves[-1].checkpoint.name} is below zero. If it was negated, "
            f"rank by {opposite}; if lower is better, rank by name/{name}:min"
        )
    return ""
