"""timm's `CheckpointSaver`."""

import re
from collections.abc import Iterable

from ckptd.discovery.trainers.base import InspectedSave, Need, Notes, RunView, Trainer


class Timm(Trainer):
    name = "timm"
    rotation_setting = "a larger --checkpoint-hist"
    tolerates_missing = True

    def wrote(self, save: InspectedSave) -> bool:
        return save.name.endswith(".pth.tar") and save.has_keys("arch", "version", "epoch")

    def notes(self, save: InspectedSave) -> Notes:
        epoch, metric = save.counter("epoch"), save.inspection.fields.get("metric")
        # A recovery file is from the middle of its epoch, so that epoch's row does not measure it.
        is_measured = epoch is not None and not save.name.startswith("recovery-")
        return Notes(
            row={"epoch": epoch} if epoch is not None and is_measured else {},
            own_scores={} if metric is None else {"metric": metric},
        )

    def needed(self, view: RunView) -> Iterable[Need]:
        for name in view.saves:
            if re.search(r"(?:^|/)(?:milestone|recovery)-", name):
                yield name, "timm keeps its milestones and recovery files by rules of its own"
