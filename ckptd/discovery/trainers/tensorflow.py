"""TensorFlow's `Saver` and `CheckpointManager`."""

import re
from collections.abc import Iterable

from ckptd.discovery.trainers.base import InspectedSave, Need, Notes, RunView, Trainer, read_text

_NEWEST = re.compile(r'^model_checkpoint_path: *"(.*)"', re.MULTILINE)
_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"


class TensorFlow(Trainer):
    name = "TensorFlow"
    rotation_setting = "max_to_keep=None"
    tolerates_missing = True
    indexes = ("checkpoint",)

    def wrote(self, save: InspectedSave) -> bool:
        return save.inspection.format == "tensorflow"

    def notes(self, save: InspectedSave) -> Notes:
        counters = {key.removesuffix(_VALUE): save.counter(key) for key in save.inspection.fields}
        number = re.search(r"-([0-9]{1,15})$", save.name)
        # The manager numbers its saves 1, 2, 3, unless it is given a number.
        named = int(number[1]) if number and int(number[1]) != counters.get("save_counter") else None
        stored = (
            counters.get(key) for key in ("global_step", "step", "optimizer/_iterations", "optimizer/iter")
        )
        step = next((each for each in (named, *stored) if each is not None), None)
        # A Saver's number is whatever its caller passed, which may be an epoch.
        is_sure = step is not None and (named is None or named in counters.values())
        return Notes(row={"step": step} if step is not None and is_sure else {})

    def needed(self, view: RunView) -> Iterable[Need]:
        for place in view.places:
            found = view.records.read(f"{place}checkpoint", read_text)
            if found and (newest := _NEWEST.search(found[0] or "")):
                yield from view.named([newest[1]], "named in TensorFlow's `checkpoint` file")
