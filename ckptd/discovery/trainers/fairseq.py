"""fairseq: `checkpoint3.pt` at an epoch's end, and `checkpoint_3_5000.pt` within one."""

import re

from ckptd.discovery.trainers.base import InspectedSave, Notes, Trainer, entries_at
from ckptd.formats import read_tree


class Fairseq(Trainer):
    name = "fairseq"
    rotation_setting = "--keep-last-epochs -1 and --keep-interval-updates -1"
    tolerates_missing = True

    def wrote(self, save: InspectedSave) -> bool:
        return save.has_keys("extra_state", "optimizer_history")

    def notes(self, save: InspectedSave) -> Notes:
        row = {}
        if named := re.match(r"checkpoint(?:([0-9]{1,15})|_\d+_([0-9]{1,15}))", save.name):
            row = {"epoch": int(named[1])} if named[1] else {"step": int(named[2])}
        fields = save.inspection.fields
        if (score := fields.get("extra_state/val_loss")) is None:
            return Notes(row=row, own_scores={})
        # Whichever metric --best-checkpoint-metric names is stored as `val_loss`.
        tree = read_tree(save.path)
        settings = _unwrapped(_unwrapped(entries_at(tree, "cfg")).get("checkpoint")) or entries_at(
            tree, "args"
        )
        metric = _value(settings.get("best_checkpoint_metric"))
        metric = metric if isinstance(metric, str) and metric != "loss" else ""
        is_maximized = _value(settings.get("maximize_best_checkpoint_metric")) is True
        is_maximized |= fields.get("extra_state/best", score) > score
        return Notes(
            row=row,
            own_scores={"val_loss": score} | ({metric: score} if metric else {}),
            monitor="val_loss",
            maximized={"val_loss": metric or "a score such as BLEU"} if is_maximized else {},
        )


def _unwrapped(node: object) -> dict[object, object]:
    """The entries of a dict, a `Namespace` or OmegaConf's `DictConfig`."""
    return entries_at(node, "_content") or entries_at(node)


def _value(node: object) -> object:
    return entries_at(node).get("_val", node)
