"""timm's `CheckpointSaver`."""

import re
from collections.abc import Iterable

from ckptd.discovery.trainers.base import Look, Need, Notes, Trainer, View


class Timm(Trainer):
    name = "timm"
    rotation_setting = "a larger --checkpoint-hist"

    def wrote(self, look: Look) -> bool:
        return look.name.endswith(".pth.tar") and look.has_keys("arch", "version", "epoch")

    def notes(self, look: Look) -> Notes:
        epoch, metric = look.counter("epoch"), look.inspection.fields.get("metric")
        # A recovery file is from the middle of its epoch, so that epoch's row does not measure it.
        is_measured = epoch is not None and not look.name.startswith("recovery-")
        return Notes(
            row={"epoch": epoch} if epoch is not None and is_measured else {},
            own_scores={} if metric is None else {"metric": metric},
        )

    def needed(self, view: View) -> Iterable[Need]:
        for name in view.saves:
            if re.search(r"(?:^|/)(?:milestone|recovery)-", name):
                yield name, "timm keeps its milestones and recovery files by rules of its own"
