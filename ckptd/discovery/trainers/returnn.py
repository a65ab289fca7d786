"""RETURNN with torch: `model.003.pt`, then `model.003.opt.pt`."""

import re

from ckptd.discovery.trainers.base import Look, Notes, Trainer

_NAME = re.compile(r".+\.([0-9]{3,9})\.pt", re.DOTALL)


class Returnn(Trainer):
    name = "RETURNN"
    rotation_setting = "cleanup_old_models = False"

    def wrote(self, look: Look) -> bool:
        named = _NAME.fullmatch(look.name)
        return named is not None and look.has_keys("step") and look.counter("epoch") == int(named[1])

    def notes(self, look: Look) -> Notes:
        return Notes(row={"epoch": int(look.name.split(".")[-2])})
