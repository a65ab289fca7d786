"""A hand-written loop, with each of the ways in which people find the save to resume from."""

import os
import re

import torch

from tests.trainers.scripts.torch_weights import weights_of


def _entries(root):
    return [root / name for name in os.listdir(root)]


# By name: whether a save is a directory, whether there is a log, and how the newest save is found.
IDIOMS = {
    "a number from every entry": (
        False,
        False,
        lambda root: max(_entries(root), key=lambda path: int(re.findall(r"\d+", path.name)[0])),
    ),
    "the last in sorted order": (False, False, lambda root: sorted(_entries(root))[-1]),
    "the newest entry by mtime": (False, False, lambda root: max(_entries(root), key=os.path.getmtime)),
    "the newest entry by ctime": (False, False, lambda root: max(_entries(root), key=os.path.getctime)),
    "the newest directory by ctime": (
        True,
        True,
        lambda root: max(filter(os.path.isdir, _entries(root)), key=os.path.getctime),
    ),
    "the newest file at any depth": (False, True, lambda root: max(root.rglob("*.pt"), key=os.path.getmtime)),
}


def _model():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def train(root, scores, saved, idiom):
    as_directory, has_log, find_newest = IDIOMS[idiom]
    model, done = _model(), 0
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    if os.listdir(root):
        newest = find_newest(root)
        state = torch.load(newest / "state.pt" if as_directory else newest)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    began_with = weights_of(model)
    for step, score in enumerate(scores[done:], done + 1):
        inputs = torch.randn(16, 8)
        (model(inputs) - inputs[:, :1]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if has_log:
            with open(root / "log.jsonl", "a") as log:
                print(f'{{"step": {step}, "val_loss": {score}}}', file=log)
        path = root / (f"step_{step:04}/state.pt" if as_directory else f"{step:04}.pt")
        path.parent.mkdir(exist_ok=True)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, path)
        saved(step, weights_of(model))
    return began_with


def load(path):
    model = _model()
    model.load_state_dict(torch.load(path)["model"])
    return weights_of(model)
