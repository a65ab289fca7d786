"""mmengine's `Runner`, which saves before it validates, and keeps a copy of its best."""

import os

import torch
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner, load_checkpoint

from tests.trainers.scripts.torch_weights import loss_of, small_model, weights_of

# Its checkpoints hold objects that torch refuses to load by default.
os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.layers = small_model()

    def forward(self, batch, mode):
        return {"loss": loss_of(self.layers)} if mode == "loss" else [0]


def train(root, scores, saved):
    model, began_with = Model(), {}

    class Mae(BaseMetric):
        def process(self, batch, outputs):
            self.results.append(0)

        def compute_metrics(self, results):
            return {"mae": scores[runner.epoch - 1]}

    class Report(Hook):
        priority = "LOWEST"

        def before_train(self, runner):
            began_with.update(weights_of(model))

        def after_val_epoch(self, runner, metrics):
            saved(runner.epoch, weights_of(model))

    batches = torch.utils.data.DataLoader([[0]] * 3)
    runner = Runner(
        model=model,
        work_dir=str(root),
        train_dataloader=batches,
        train_cfg={"by_epoch": True, "max_epochs": len(scores)},
        optim_wrapper={"optimizer": {"type": "AdamW", "lr": 0.01}},
        val_dataloader=batches,
        val_cfg={},
        val_evaluator=[Mae()],
        default_hooks={
            "checkpoint": {"type": "CheckpointHook", "interval": 1, "save_best": "mae", "rule": "less"}
        },
        custom_hooks=[Report()],
        resume=True,
    )
    runner.train()
    return began_with


def load(path):
    model = Model()
    load_checkpoint(model, str(path), strict=True)
    return weights_of(model)
