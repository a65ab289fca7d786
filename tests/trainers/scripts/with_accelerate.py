"""Accelerate with automatic names and its own rotation. It resumes if it finds a save."""

import os

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_file

from tests.trainers.scripts.torch_weights import weights_of


def _model():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def train(root, scores, saved):
    project = ProjectConfiguration(project_dir=str(root), automatic_checkpoint_naming=True, total_limit=5)
    accelerator = Accelerator(project_config=project, cpu=True)
    model = _model()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    if (root / "checkpoints").exists():
        accelerator.load_state()
        project.iteration = 1 + max(int(name.split("_")[1]) for name in os.listdir(root / "checkpoints"))
    began_with = weights_of(model)
    for number in range(project.iteration, len(scores)):
        inputs = torch.randn(16, 8)
        accelerator.backward((model(inputs) - inputs[:, :1]).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        accelerator.save_state()
        saved(number, weights_of(model))
    return began_with


def load(path):
    model = _model()
    model.load_state_dict(load_file(path / "model.safetensors" if path.is_dir() else path))
    return weights_of(model)
