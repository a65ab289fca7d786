"""Writes small runs, and scans them."""

import os
import time
from pathlib import Path

import torch

from ckptd.config.policy import Policy
from ckptd.discovery import References, Scanner, find_runs
from ckptd.model.run import Run

HOUR = 3600
DAY = 24 * HOUR


def weights(value=1.0, size=4):
    return {"fc.weight": torch.full((size, 2), float(value)), "fc.bias": torch.zeros(size)}


def optimizer():
    moments = {"step": torch.tensor(1.0), "exp_avg": torch.ones(4, 2), "exp_avg_sq": torch.ones(4, 2)}
    return {"state": {0: moments}, "param_groups": [{"lr": 0.1, "params": [0]}]}


def age(path, seconds):
    when = time.time() - seconds
    for each in (path, *path.rglob("*")) if path.is_dir() else (path,):
        os.utime(each, (when, when), follow_symlinks=False)


def save(path, content=None, *, ago=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        torch.save(weights() if content is None else content, file)
    if ago is not None:
        age(path, ago)
    return path


def save_all(directory, *names, content=None, ago=None):
    for name in names:
        save(directory / name, content, ago=ago)


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def policy(**table):
    return Policy.model_validate({"settle_for": 0, **table})


def scan(run, before=None, *, root=None, **table):
    """`before` is an earlier scan, or only its sightings."""
    memory = (before.sightings, before.histories) if isinstance(before, Run) else (before or {},)
    return Scanner(run, root or run, references=References(root or run)).scan(policy(**table), *memory)


def runs_below(root, **table):
    return [str(run.relative_to(root)) for run in find_runs(root, lambda _: policy(**table))]


def steps(run):
    return {series.key: [each.step for each in series.checkpoints] for series in run.series}


def by_name(run):
    return {checkpoint.name: checkpoint for checkpoint in run.checkpoints}


def needed(run):
    return {each.name for each in run.checkpoints if each.needed}


def states(run):
    return [checkpoint.state.name for checkpoint in run.checkpoints]


def scores(run, metric):
    return [each.metrics.get(metric) for each in run.checkpoints]


def cut(path: Path, share=0.5):
    os.truncate(path, int(path.stat().st_size * share))
