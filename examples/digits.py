"""A small convolutional network, and scikit-learn's 1,797 images of digits in three fixed splits."""

from pathlib import Path
from typing import Literal

import torch
from sklearn.datasets import load_digits
from torch import nn

Split = tuple[torch.Tensor, torch.Tensor]

_SHARES = {"train": slice(0, 900), "validation": slice(900, 1260), "test": slice(1260, None)}


def split(name: Literal["train", "validation", "test"]) -> Split:
    """The images and their labels."""
    data = load_digits()
    chosen = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))[_SHARES[name]]
    images = torch.tensor(data.images, dtype=torch.float32).unsqueeze(1) / 16
    return images[chosen], torch.tensor(data.target)[chosen]


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(32 * 4 * 4, 10),
    )


def load(path: str | Path) -> nn.Module:
    """The network in a checkpoint."""
    model = network()
    model.load_state_dict(torch.load(path, weights_only=True)["model"])
    return model


@torch.no_grad()
def score(model: nn.Module, data: Split) -> tuple[float, float]:
    """The loss and the accuracy."""
    images, labels = data
    logits = model.eval()(images)
    return nn.functional.cross_entropy(logits, labels).item(), (
        logits.argmax(1) == labels
    ).float().mean().item()
