"""The task of the manual's examples: a noisy linear regression, which trains in a moment."""

import torch

WIDTH = 256
_TRUTH = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0)) / WIDTH**0.5


def network() -> torch.nn.Module:
    return torch.nn.Linear(WIDTH, WIDTH)


def examples(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs, noise = torch.randn(2, count, WIDTH, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs @ _TRUTH + noise / 2


def loss(model: torch.nn.Module, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.mse_loss(model(inputs), targets)


@torch.no_grad()
def validate(model: torch.nn.Module) -> float:
    return round(loss(model, *examples(256, seed=1)).item(), 3)
