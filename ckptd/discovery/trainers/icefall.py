"""icefall: `epoch-3.pt` and `checkpoint-8000.pt`, two series in one directory."""

from ckptd.discovery.trainers.base import InspectedSave, Notes, RunView, Trainer
from ckptd.scores.clues import Logs


class Icefall(Trainer):
    name = "icefall"
    rotation_setting = "a larger --keep-last-k"
    tolerates_missing = True

    def wrote(self, save: InspectedSave) -> bool:
        return save.has_keys("batch_idx_train", "sampler")

    def notes(self, save: InspectedSave) -> Notes:
        # Its fields are running bests and the training loss.
        return Notes(own_scores={})

    def logs(self, view: RunView) -> Logs:
        # It validates at fixed batches within an epoch, never at the weights that it saves.
        return Logs(usable=False)
