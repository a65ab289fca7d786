"""Writes what a small training script would, and plans it."""

import json

from tests.discovery.runs import DAY, age, save, weights, write
from tests.support import ckptd

LOSS = [0.9, 0.7, 0.75, 0.4, 0.55, 0.45, 0.6, 0.65]


def train(root, name="epoch_{n}.pt", text="", log="train.log", first=1):
    """`v` is lowest at the fourth save, and `a` highest. `t`, the training's, falls throughout."""
    printed = ""
    for place, loss in enumerate(LOSS):
        n, ago = first + place, DAY + (7 - place) * 600
        fields = {
            "n": n,
            "before": n - 1,
            "s": 1000 * n,
            "v": loss,
            "a": round(1 - loss, 2),
            "t": 9.5 - place,
        }
        save(root / name.format(**fields), weights(1 + place / 100), ago=ago)
        printed += text.format(**fields) + "\n"
    if text:
        age(write(root / log, printed), DAY + 1)


def planned(root, metric, *flags):
    return json.loads(ckptd("plan", root, "--json", "--max-save", 1, "--best-by", metric, *flags).stdout)


def kept(report):
    """By their places in the training."""
    (run,) = (each for each in report["runs"] if each["checkpoints"])
    return [place for place, each in enumerate(run["checkpoints"], 1) if each["action"] == "keep"]
