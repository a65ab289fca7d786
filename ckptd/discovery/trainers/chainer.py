"""Chainer's `snapshot` extension, which ESPnet1 also uses for its torch models."""

import re
from collections.abc import Iterable
from pathlib import Path

from ckptd.discovery.trainers.base import InspectedSave, Need, Notes, RunView, Trainer, best_of, read_text
from ckptd.model.metric import Metric

# ESPnet1 writes its snapshots to `exp/NAME/results`, below the script that averages them after the training.
_RECIPE = "../../../run.sh"
# What that average ranks by. With none named, it takes the first that the log has.
_METRICS = {
    "acc": Metric("validation/main/acc", True),
    "perplexity": Metric("val_perplexity", False),
    "loss": Metric("validation/main/loss", False),
    "bleu": Metric("validation/main/bleu", True),
    "cer": Metric("validation/main/cer", False),
    "cer_ctc": Metric("validation/main/cer_ctc", False),
}
_SNAPSHOT = re.compile(r"snapshot(?:\.(ep|iter)\.|_(epoch|iter)_)([0-9]{1,15})")


class Chainer(Trainer):
    name = "Chainer or ESPnet1"
    rotation_setting = "snapshot(n_retains=-1)"
    tolerates_missing = True

    def wrote(self, save: InspectedSave) -> bool:
        is_snapshot = save.inspection.format == "npz" or save.has_keys("trainer") or ".ep." in save.name
        return is_snapshot and _SNAPSHOT.fullmatch(save.name) is not None

    def notes(self, save: InspectedSave) -> Notes:
        unit = "step" if "iter" in save.name else "epoch"
        # The numbers in a snapshot are the running sums of its extensions, not scores.
        return Notes(row={unit: int(re.split(r"[._]", save.name)[-1])}, own_scores={})

    def needed(self, view: RunView) -> Iterable[Need]:
        found = view.records.read(_RECIPE, _read_recipe) if view.run.name == "results" else None
        recipe = (found[0] if found else None) or {}
        if not re.fullmatch(r"[1-9][0-9]{0,5}", recipe.get("n_average", "")):
            return []
        count = int(recipe["n_average"])
        scores = {each.name: each.metrics for each in view.live_in("") if ".ep." in each.name}
        names = list(scores)[-count:]
        if recipe.get("use_valbest_average") == "true":
            logged = (
                key for key, each in _METRICS.items() if any(each.name in one for one in scores.values())
            )
            metric = _METRICS.get(recipe.get("metric", "")) or _METRICS[next(logged, "acc")]
            names = best_of(scores, metric, count) + [
                name for name in scores if metric.name not in scores[name]
            ]
        return [(name, f"among the {count} that ESPnet1's run.sh averages") for name in names]


def _read_recipe(path: Path) -> dict[str, str]:
    """The script's settings, unless it leaves the average to ckptd or makes none."""
    text = read_text(path)
    return (
        dict(re.findall(r"^(\w+)=\"?(\w*)", text, re.MULTILINE)) if "average_checkpoints.py" in text else {}
    )
