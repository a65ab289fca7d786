"""fairseq: `checkpoint3.pt` at an epoch's end, and `checkpoint_3_5000.pt` within one."""

import re

from ckptd.discovery.trainers.base import InspectedSave, Notes, Trainer


class Fairseq(Trainer):
    name = "fairseq"
    rotation_setting = "--keep-last-epochs -1 and --keep-interval-updates -1"

    def wrote(self, save: InspectedSave) -> bool:
        return save.has_keys("extra_state", "optimizer_history")

    def notes(self, save: InspectedSave) -> Notes:
        row = {}
        if named := re.match(r"checkpoint(?:([0-9]{1,15})|_\d+_([0-9]{1,15}))", save.name):
            row = {"epoch": int(named[1])} if named[1] else {"step": int(named[2])}
        # Whichever metric --best-checkpoint-metric names is stored under this key.
        score = save.inspection.fields.get("extra_state/val_loss")
        return Notes(row=row, own_scores={} if score is None else {"val_loss": score})
