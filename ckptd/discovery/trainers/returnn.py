"""RETURNN with torch: `model.003.pt`, then `model.003.opt.pt`."""

import re

from ckptd.discovery.trainers.base import InspectedSave, Notes, Trainer

_NAME = re.compile(r".+\.([0-9]{3,9})\.pt", re.DOTALL)


class Returnn(Trainer):
    name = "RETURNN"
    rotation_setting = "cleanup_old_models = False"
    tolerates_missing = True

    def wrote(self, save: InspectedSave) -> bool:
        named = _NAME.fullmatch(save.name)
        return named is not None and save.has_keys("step") and save.counter("epoch") == int(named[1])

    def notes(self, save: InspectedSave) -> Notes:
        return Notes(row={"epoch": int(save.name.split(".")[-2])})
