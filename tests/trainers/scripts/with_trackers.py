"""A hand-written loop whose scores go only to a tracker, which keeps them on the local disk."""

import os
from contextlib import contextmanager

import torch

from tests.trainers.scripts.torch_weights import small_model, take_step, weights_of

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_ALLOW_FILE_STORE="true",
)


@contextmanager
def _wandb(root):
    for kind in ("CACHE", "CONFIG", "DATA"):
        os.environ[f"WANDB_{kind}_DIR"] = str(root.parent / "wandb_user")
    import wandb

    settings = wandb.Settings(console="off", disable_git=True, x_disable_stats=True, x_disable_meta=True)
    with wandb.init(dir=root, settings=settings) as run:
        yield lambda step, score: run.log({"val_loss": score}, step=step, commit=True)
    wandb.teardown()


@contextmanager
def _mlflow(uri):
    import mlflow

    mlflow.set_tracking_uri(uri)
    earlier = mlflow.MlflowClient().search_runs(["0"])
    with mlflow.start_run(earlier[0].info.run_id if earlier else None):
        yield lambda step, score: mlflow.log_metric("val_loss", score, step)


TRACKERS = {
    "W&B": _wandb,
    "MLflow's files": lambda root: _mlflow((root / "mlruns").as_uri()),
    "MLflow's database": lambda root: _mlflow(f"sqlite:///{root}/mlflow.db"),
}


def train(root, scores, saved, tracker, resume=None):
    os.chdir(root)
    model, done = small_model(), 0
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    if resume:
        state = torch.load(resume)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    began_with = weights_of(model)
    (root / "checkpoints").mkdir(exist_ok=True)
    with TRACKERS[tracker](root) as log:
        for step, score in enumerate(scores[done:], done + 1):
            take_step(model, optimizer)
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, root / f"checkpoints/step_{step}.pt")
            log(step, score)
            saved(step, weights_of(model))
    return began_with


def load(path):
    model = small_model()
    model.load_state_dict(torch.load(path)["model"])
    return weights_of(model)
