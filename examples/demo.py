"""Trains a small network under `ckptd run`, and shows what came of it."""

import argparse
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import digits
from rich.console import Console
from rich.table import Table

import ckptd

EPOCHS = 40
POLICY = ("--max-save", "5", "--best-by", "val_loss")
CKPTD = (sys.executable, "-m", "ckptd")

console = Console(highlight=False)


def announce(*words: str) -> None:
    console.print(f"\n$ {shlex.join(words)}", style="bold", markup=False, soft_wrap=True)


def train(run: Path) -> None:
    script, arguments = Path(__file__).with_name("train_digits.py"), (run.name, f"--epochs={EPOCHS}")
    announce("ckptd", "run", run.name, *POLICY, "--", "python", script.name, *arguments)
    command = [*CKPTD, "run", run.name, *POLICY, "--", sys.executable, str(script), *arguments]
    subprocess.run(command, cwd=run.parent, check=True)


def compare(run: Path) -> None:
    (average,) = ckptd.plan(run).runs[0].averages
    models = {"last": ckptd.latest(run), "best": ckptd.best(run, "val_loss"), "averaged": average.output}
    test = digits.split("test")
    scores = {name: digits.score(digits.load(path), test) for name, path in models.items()}
    table = Table("model", "file", "test loss", "test accuracy", box=None, pad_edge=False)
    for name, (loss, accuracy) in scores.items():
        table.add_row(name, str(models[name].relative_to(run)), f"{loss:.4f}", f"{accuracy:.2%}")
    console.print(f"\nOn {len(test[1])} test images, which neither training nor ckptd has seen:\n")
    console.print(table)
    console.print(f"\nThe {min(scores, key=lambda name: scores[name][0])} model has the lowest test loss.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="work in this new directory, and leave it there"
    )
    keep = parser.parse_args().keep
    if keep and keep.exists():
        parser.error(f"{keep} exists, and the demo removes checkpoints: name a new directory")
    with tempfile.TemporaryDirectory(prefix="ckptd-demo-") as scratch:
        run = (keep or Path(scratch, "exp")).resolve()
        run.mkdir(parents=True)
        train(run)
        announce("ckptd", "plan", run.name)
        subprocess.run([*CKPTD, "plan", run.name], cwd=run.parent, check=True)
        console.print(f"\n{len(list(run.glob('epoch_*.pt')))} of {EPOCHS} checkpoints are left.")
        compare(run)


if __name__ == "__main__":
    main()
