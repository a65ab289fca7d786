"""Trainers that delete their own old saves, and die if one is gone. Each resumes from its newest."""

import os

import torch

from tests.trainers.scripts.torch_weights import small_model, take_step, weights_of


def _log(root, epoch, score):
    with open(root / "log.jsonl", "a") as log:
        print(f'{{"epoch": {epoch}, "val_loss": {score}}}', file=log)


def _loop(root, scores, saved, limit):
    model, state = small_model(), {"epoch": 0, "kept": []}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    if saves := list(root.glob("**/*.pt")):
        state = torch.load(max(saves, key=os.path.getctime))
        model.load_state_dict(state["model"])
    began_with, kept = weights_of(model), state["kept"]
    for epoch, score in enumerate(scores[state["epoch"] :], state["epoch"] + 1):
        take_step(model, optimizer)
        _log(root, epoch, score)
        *old, kept = *kept[: 1 - limit], [*kept[1 - limit :], f"epoch_{epoch}.pt"]
        torch.save({"model": model.state_dict(), "epoch": epoch, "kept": kept}, root / kept[-1])
        for name in old:
            os.remove(root / name)
        saved(epoch, weights_of(model))
    return began_with


def _torchtnt(root, scores, saved, limit):
    from torchtnt.framework import train
    from torchtnt.framework.callbacks import DistributedCheckpointSaver, Lambda
    from torchtnt.framework.unit import TrainUnit

    class Unit(TrainUnit):
        def __init__(self):
            super().__init__()
            self.module = small_model()
            self.optimizer = torch.optim.AdamW(self.module.parameters(), lr=0.01)

        def train_step(self, state, data):
            take_step(self.module, self.optimizer)

        def on_train_epoch_end(self, state):
            _log(root, epoch := self.train_progress.num_epochs_completed, scores[epoch - 1])

    def report(_, unit):
        saved(unit.train_progress.num_steps_completed, weights_of(unit.module))

    saver = DistributedCheckpointSaver(str(root), save_every_n_epochs=1, keep_last_n_checkpoints=limit)
    saver.restore_from_latest(str(root), unit := Unit())
    began_with = weights_of(unit.module)
    train(unit, [0, 1], max_epochs=len(scores), callbacks=[saver, Lambda(on_train_epoch_end=report)])
    return began_with


def train(root, scores, saved, trainer, limit):
    return {"loop": _loop, "torchtnt": _torchtnt}[trainer](root, scores, saved, limit)
