"""A plain training loop. After each epoch it saves `epoch_N.pt` and adds a row to `log.csv`."""

import argparse
import json
from pathlib import Path

import task
import torch


def train(out: Path, epochs: int = 8, lr: float = 0.02, resume: Path | None = None) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, done = task.network(), 0
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    if resume:
        state = torch.load(resume)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["epoch"]
    else:
        out.mkdir(parents=True, exist_ok=True)
        (out / "hparams.json").write_text(json.dumps({"lr": lr}))
        (out / "log.csv").write_text("epoch,val_loss\n")
    inputs, targets = task.examples(512, seed=2)
    for epoch in range(done + 1, epochs + 1):
        torch.manual_seed(epoch)
        for batch in torch.randperm(len(inputs)).split(32):
            optimizer.zero_grad()
            task.loss(model, inputs[batch], targets[batch]).backward()
            optimizer.step()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        torch.save(state, out / f"epoch_{epoch}.pt")
        with (out / "log.csv").open("a") as log:
            print(epoch, task.validate(model), sep=",", file=log)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("out", type=Path)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--lr", type=float)
    parser.add_argument("--resume", type=Path)
    train(**vars(parser.parse_args()))
