"""Notices a metric that would be ranked backwards, because its name says the opposite of its values."""

import re
from collections.abc import Sequence

from ckptd.model.explanation import Hint
from ckptd.model.metric import Metric
from ckptd.scores.advice import ranking_by
from ckptd.scores.saves import Saves


def why_backwards(
    metric: Metric, spelling: Metric, saves: Saves, scores: Sequence[float], *, is_logged: bool
) -> list[Hint]:
    """None if the direction is beyond doubt. `spelling` has the name under which the scores were found."""
    name = spelling.name
    if not scores or not metric.has_usual_direction:
        return []
    opposite = ranking_by(saves.best_by, metric, str(Metric(metric.name, not metric.maximize)))
    for save in saves.all if not metric.maximize else ():
        for key, meaning in save.clues.maximized.items():
            if key.casefold() == name.casefold():
                what = f"holds {meaning}" if meaning else "is maximised by the trainer"
                return [Hint(f"{name} in {save.checkpoint.name} {what}, so higher is better", opposite)]
    if metric.is_contradicted_by(scores):
        sign, better = "below" if max(scores) <= 0 else "above", "lower" if metric.maximize else "higher"
        why = f"{name} is {sign} zero throughout, which goes against its name, so {better} may be better"
        return [Hint(why, opposite)]
    # ignite keeps the highest scores, so its users negate a loss, and the name of the file does not say so.
    form, newest = re.compile(rf"(?i)_\d+_{re.escape(name)}=-"), saves.all[-1].checkpoint.name
    is_named = not is_logged and all(spelling.score(save.own) is None for save in saves.all)
    if is_named and not metric.maximize and max(scores) < 0 and form.search(newest):
        return [
            Hint(f"{name} in {newest} is below zero, and may have been negated", opposite),
            Hint(
                f"{name} in {newest} may be below zero by itself",
                ranking_by(saves.best_by, metric, f"name/{name}:min"),
            ),
        ]
    return []
