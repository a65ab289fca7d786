"""An ordinary training script: after each epoch it saves `epoch_N.pt` and adds a row to `log.csv`."""

import argparse
from pathlib import Path

import digits
import torch


def train(directory: Path, epochs: int, seed: int) -> None:
    torch.manual_seed(seed)
    # The batches are too small for more threads to help.
    torch.set_num_threads(1)
    (images, labels), validation = digits.split("train"), digits.split("validation")
    model = digits.network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "log.csv").open("w") as log:
        print("epoch,val_loss,val_acc", file=log)
        for epoch in range(1, epochs + 1):
            model.train()
            for batch in torch.randperm(len(labels)).split(30):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
                optimizer.step()
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
            torch.save(state, directory / f"epoch_{epoch}.pt")
            print(epoch, *digits.score(model, validation), sep=",", file=log, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    train(**vars(parser.parse_args()))
