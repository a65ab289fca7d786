"""Chainer's `snapshot` extension, which ESPnet1 also uses for its torch models."""

import re

from ckptd.discovery.trainers.base import Look, Notes, Trainer

_SNAPSHOT = re.compile(r"snapshot(?:\.(ep|iter)\.|_(epoch|iter)_)([0-9]{1,15})")


class Chainer(Trainer):
    name = "Chainer or ESPnet1"
    rotation_setting = "snapshot(n_retains=-1)"

    def wrote(self, look: Look) -> bool:
        is_snapshot = look.inspection.format == "npz" or look.has_keys("trainer") or ".ep." in look.name
        return is_snapshot and _SNAPSHOT.fullmatch(look.name) is not None

    def notes(self, look: Look) -> Notes:
        unit = "step" if "iter" in look.name else "epoch"
        # The numbers in a snapshot are the running sums of its extensions, not scores.
        return Notes(row={unit: int(re.split(r"[._]", look.name)[-1])}, own_scores={})
