"""Is an average better than the last or the best checkpoint, and what does it cost in disk?

Trains the network of examples/ on scikit-learn's digits once for each seed. Each method then gets its own
copy of every run, and `ckptd watch --once` applies the method's policy. All choices go by the loss on the
validation split. The table reports the test split.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import ckptd

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
sys.path.insert(0, str(EXAMPLES))

import digits  # noqa: E402
from train_digits import train  # noqa: E402

EPOCHS = 40
EVALUATE = json.dumps([sys.executable, str(EXAMPLES / "evaluate.py"), "{checkpoint}"])
NEWEST = "keep.max_save = 1"
BEST = f'{NEWEST}\nkeep.best_by = "val_loss"'
# Each policy keeps only what its method needs.
METHODS = {
    "last": NEWEST,
    "best": BEST,
    "last:5": f"{NEWEST}\naverage = [{{ last = 5 }}]",
    "best:5": f"{BEST}\naverage = [{{ best = 5 }}]",
    "running mean": f'{NEWEST}\naverage = [{{ running = "mean", from_step = {EPOCHS // 2 + 1} }}]',
    "greedy soup": f'{BEST}\naverage = [{{ soup = "greedy", best = 5 }}]\nevaluate = {EVALUATE}',
}


class Result(NamedTuple):
    loss: float
    accuracy: float
    inputs: int
    # In units of one checkpoint.
    disk: float


def apply_policies(scratch: Path) -> None:
    config = "[workers]\ncount = 2\nthreads = 1\n"
    for method, policy in METHODS.items():
        shutil.copytree(scratch / "trained", scratch / method)
        config += f'[[watch]]\npath = "{method}"\nkeep.trash_for = "0s"\n{policy}\n'
    (scratch / "config.toml").write_text(config)
    command = [sys.executable, "-m", "ckptd", "watch", "--once", "--quiet", "-c", scratch / "config.toml"]
    done = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)


def measure(run: Path, test: digits.Split) -> Result:
    (plan,) = ckptd.plan(run).runs
    newest, inputs = ckptd.latest(run), 1
    if plan.averages:
        model = plan.averages[0].output
        inputs = len(json.loads(Path(f"{model}.json").read_text())["inputs"])
    else:
        model = ckptd.best(run) if plan.ranked_by else newest
    used = sum(path.stat().st_size for path in run.rglob("*") if path.is_file())
    return Result(*digits.score(digits.load(model), test), inputs, used / newest.stat().st_size)


def spread(values: list[float], form: str) -> str:
    return f"{statistics.mean(values):{form}} ± {statistics.stdev(values):{form}}"


def print_table(results: dict[str, list[Result]]) -> None:
    print("| Method | Test loss | Test accuracy, % | Loss below last | Loss below best | Inputs | Disk |")
    print("|---|---|---|---|---|---|---|")
    for method, own in results.items():
        losses, accuracies, inputs, disk = map(list, zip(*own, strict=True))
        cells = [method, spread(losses, ".4f"), spread([100 * each for each in accuracies], ".2f")]
        for rival in ("last", "best"):
            wins = sum(mine < theirs.loss for mine, theirs in zip(losses, results[rival], strict=True))
            cells.append("" if rival == method else f"{wins} of {len(own)}")
        cells += [f"{statistics.mean(inputs):.1f}", f"{statistics.mean(disk):.1f}"]
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    seeds = range(parser.parse_args().seeds)
    if len(seeds) < 2:
        parser.error("a spread needs at least two seeds")
    test = digits.split("test")
    with tempfile.TemporaryDirectory(prefix="ckptd-experiment-") as name:
        scratch = Path(name)
        for seed in seeds:
            print(f"training with seed {seed}", file=sys.stderr)
            train(scratch / "trained" / f"seed_{seed}", EPOCHS, seed)
        print("applying the policies", file=sys.stderr)
        apply_policies(scratch)
        print_table(
            {
                method: [measure(scratch / method / f"seed_{seed}", test) for seed in seeds]
                for method in METHODS
            }
        )
    print(f"\nMean ± standard deviation over {len(seeds)} seeds, on {len(test[1])} test images.")
    print(f"Disk is all that a run holds at its end, in checkpoints. Training wrote {EPOCHS}.")


if __name__ == "__main__":
    main()
