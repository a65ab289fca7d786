"""The small Transformer of `experiment.py`, which predicts the next byte of a text, and its training."""

import copy
import csv
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

CONTEXT = 64
WIDTH = 96
HEADS = 4
LAYERS = 2
BATCH = 32
RATE = 3e-3
WARMUP = 100
STEPS = 4000
SAVE_EVERY = 50
# A copy of the run ends at each of these steps, after lowering its rate to zero over the last fifth of them.
DECAY_ENDS = (2000, 3000, 4000)
# The text is dealt out in blocks, so that every split has some of every subject.
BLOCK = 4096


class Text(NamedTuple):
    train: torch.Tensor
    validation: torch.Tensor
    test: torch.Tensor


def read_text(directory: Path) -> Text:
    """Split the `.txt` files below a directory. The splits are the same for every seed."""
    data = bytearray().join(path.read_bytes() for path in sorted(directory.rglob("*.txt")))
    if len(data) < 1000 * BLOCK:
        raise ValueError(f"{directory} holds less than 4 MB in .txt files")
    whole = torch.frombuffer(data, dtype=torch.uint8)
    blocks = whole[: len(whole) // BLOCK * BLOCK].view(-1, BLOCK)
    blocks = blocks[torch.randperm(len(blocks), generator=torch.Generator().manual_seed(0))]
    return Text(blocks[80:].flatten(), blocks[:16].flatten(), blocks[16:80].flatten())


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.attention_out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attention_in(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def loss(self, windows: torch.Tensor) -> torch.Tensor:
        """The mean loss, in nats a byte, on rows of `CONTEXT + 1` bytes."""
        windows = windows.long()
        logits = self.head(self.layers(self.tokens(windows[:, :-1]) + self.positions.weight))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def load(path: Path) -> Model:
    model = Model()
    model.load_state_dict(torch.load(path)["model"])
    return model


@torch.no_grad()
def score(model: Model, text: torch.Tensor) -> float:
    windows = text.unfold(0, CONTEXT + 1, CONTEXT)
    return sum(model.loss(batch).item() * len(batch) for batch in windows.split(BATCH)) / len(windows)


class Training:
    """A model with its optimizer. A step's batch depends only on the seed and the step."""

    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        self.seed = seed
        self.step = 0
        self.model = Model()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)

    def advance(self, text: torch.Tensor, rate: float) -> None:
        self.step += 1
        generator = torch.Generator().manual_seed(self.seed * 1_000_000 + self.step)
        starts = torch.randint(len(text) - CONTEXT, (BATCH, 1), generator=generator)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.zero_grad()
        self.model.loss(text[starts + torch.arange(CONTEXT + 1)]).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()

    def save(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        torch.save({"model": self.model.state_dict(), "step": self.step}, directory / f"step_{self.step}.pt")


def train(directory: Path, text: Text, seed: int) -> None:
    """Train at a constant rate into `constant/`, and leave the copies that decay in `decayed/`."""
    training = Training(seed)
    (directory / "constant").mkdir(parents=True, exist_ok=True)
    with open(directory / "constant" / "metrics.csv", "w", newline="", buffering=1) as file:
        log = csv.writer(file)
        log.writerow(["step", "val_loss"])
        while training.step < STEPS:
            training.advance(text.train, RATE * min(1, (training.step + 1) / WARMUP))
            if training.step % SAVE_EVERY == 0:
                training.save(directory / "constant")
                log.writerow([training.step, score(training.model, text.validation)])
            for end in DECAY_ENDS:
                if training.step == end * 4 // 5:
                    decay(copy.deepcopy(training), text.train, end).save(directory / "decayed")


def decay(training: Training, text: torch.Tensor, end: int) -> Training:
    length = end - training.step
    while training.step < end:
        training.advance(text, RATE * (end - training.step) / length)
    return training
