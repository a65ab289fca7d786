"""Keras's `ModelCheckpoint`, which counts epochs from 1 in names while its logs count from 0."""

from msgspec.structs import replace

from ckptd.discovery.trainers.base import InspectedSave, RunView, Trainer
from ckptd.model.run import State
from ckptd.scores.clues import Clues


class Keras(Trainer):
    name = "Keras"

    def wrote(self, save: InspectedSave) -> bool:
        return save.inspection.format.startswith("keras")

    def correct_clues(self, view: RunView, clues: dict[str, Clues]) -> None:
        for series in view.series:
            complete = [each for each in series.checkpoints if each.state is State.COMPLETE]
            # A hand-written callback counts from 0. The ordinals still show that once number 0 is gone.
            if all(each.ordinal == each.step + 1 for each in complete) or series.checkpoints[0].step == 0:
                continue
            for checkpoint in series.checkpoints:
                clue = clues[checkpoint.name]
                if clue.name_counters.keys() in ({"epoch"}, {""}):
                    clues[checkpoint.name] = replace(clue, row={"epoch": checkpoint.step - 1})
