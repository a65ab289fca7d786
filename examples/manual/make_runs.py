"""Makes `exp/`, with the three runs that the manual's examples use. They look a month old."""

import os
import time
from pathlib import Path

from train import train

# Each run's epochs and learning rate.
RUNS = {"base": (8, 0.02), "fast": (7, 0.04), "slow": (9, 0.002)}
HOUR = 3600

if __name__ == "__main__":
    Path("exp").mkdir()
    start = time.time() - 32 * 24 * HOUR
    for name, (epochs, rate) in RUNS.items():
        run = Path("exp", name)
        train(run, epochs, rate)
        for hours, file in enumerate([run / "hparams.json", *sorted(run.glob("*.pt"))]):
            os.utime(file, (start + hours * HOUR,) * 2)
        os.utime(run / "log.csv", (start + hours * HOUR + 1,) * 2)
