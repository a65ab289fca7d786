"""Sweeps on disk."""

import json
import os
import sys
import time
from pathlib import Path

from tests.support import backdate, make_run, save, steps_in

MARKER = 'done = { marker = "DONE" }\n'
DAY = 86400.0


def sweep(keep_runs=1, more="average = []"):
    return f'{MARKER}sweep = {{ keep_runs = {keep_runs}, by = "val_loss" }}\n{more}\n'


def ended(run, best, losses=None):
    """Three checkpoints, of which the second is the best, and a marker."""
    losses = losses or [best + 0.5, best, best + 0.25]
    make_run(run, range(1, len(losses) + 1), losses)
    (run / "DONE").touch()
    return run


def left(root):
    """The steps that each run has."""
    return {run.name: steps_in(run) for run in sorted(Path(root).iterdir()) if (run / "log.csv").exists()}


def age(directory, seconds):
    for each in (directory, *directory.rglob("*")):
        at = each.lstat().st_mtime - seconds
        os.utime(each, (at, at), follow_symlinks=False)


def evaluating(directory, scores, more="average = { last = 2 }"):
    """An `evaluate` that looks a model's score up by the names of its run and of its file."""
    script = directory / "score.py"
    script.write_text(
        "import sys\n"
        "run, *_, name = sys.argv[1].rpartition('/exp/')[2].split('/')\n"
        f"print({scores!r}.get(run + '/' + name.removesuffix('.pt'), 9))"
    )
    return f"evaluate = {json.dumps([sys.executable, '-SI', str(script), '{checkpoint}'])}\n{more}"


def version(logs, number, losses, first_epoch=0, steps=10, keep=None, **params):
    """One start of Lightning, with a save and a row for each epoch. `keep` are the epochs that it kept."""
    directory, rows = logs / f"version_{number}", ["epoch,step,val_loss"]
    directory.mkdir(parents=True)
    for epoch, loss in enumerate(losses, first_epoch):
        step = (epoch + 1) * steps
        rows.append(f"{epoch},{step - 1},{loss}")
        if keep is None or epoch in keep:
            fields = {"pytorch-lightning_version": "2.6.0", "global_step": step, "epoch": epoch}
            at = time.time() - 300 + 20 * number + epoch
            save(directory / f"checkpoints/epoch={epoch}-step={step}.ckpt", step, at=at, **fields)
    (directory / "metrics.csv").write_text("\n".join(rows) + "\n")
    (directory / "hparams.yaml").write_text(json.dumps(params))
    return directory


def transformers_run(run, losses, max_steps=None, at=None, **state):
    """Checkpoints as its `Trainer` leaves them, with the best one on record."""
    import torch
    from safetensors.torch import save_file

    rows = [{"step": step, "eval_loss": loss} for step, loss in enumerate(losses, 1)]
    for step in range(1, len(losses) + 1):
        directory = run / f"checkpoint-{step}"
        directory.mkdir(parents=True)
        save_file({"fc.weight": torch.full((2, 2), float(step))}, directory / "model.safetensors")
        best = losses.index(min(losses[:step])) + 1
        record = {"global_step": step, "max_steps": max_steps or len(losses), "log_history": rows[:step]}
        record |= {"best_model_checkpoint": f"out/checkpoint-{best}", **state}
        (directory / "trainer_state.json").write_text(json.dumps(record))
        (directory / "config.json").write_text(json.dumps({"dropout": min(losses)}))
        backdate(directory, (at or time.time() - DAY) + step)
    return run
