"""Stable-Baselines3's `CheckpointCallback`. Its format knows when a save is whole."""

from ckptd.discovery.trainers.base import InspectedSave, Trainer


class StableBaselines(Trainer):
    name = "Stable-Baselines3"

    def wrote(self, save: InspectedSave) -> bool:
        return save.inspection.format == "stable-baselines3"
