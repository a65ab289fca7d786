"""Does an average of a run at a constant learning rate match a run that really lowers its rate?

Trains the model of `language_model.py` once for each seed, has ckptd average its checkpoints, and prints a
table. Every choice goes by the loss on the validation split, and the table reports the test split.
"""

import argparse
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import language_model as lm
import torch

import ckptd

# Debian's python3.11-doc puts the sources of Python's documentation here.
TEXT = Path("/usr/share/doc/python3.11/html/_sources")
AVERAGES = {f"last:{count}": {"last": count} for count in (2, 4, 8, 16, 32)} | {
    "last:16, linear weights": {"last": 16, "weights": "linear"},
    "best:8": {"best": 8, "by": "val_loss"},
    "power": {"running": "power"},
    "power, gamma 7": {"running": "power", "gamma": 7},
}
LAST, BEST, DECAYED = "The last checkpoint", "The best checkpoint", "A real decay"
CHOSEN = "The average that validation chose"
PLOTTED = (LAST, "last:2", "last:8", "last:32", "power")
PLOT_EVERY = 400

# By method and step.
Losses = dict[tuple[str, int], float]


def model_of(directory: Path, method: str, step: int) -> lm.Model:
    """What a method would have given had training stopped at this step."""
    if method in (LAST, DECAYED):
        return lm.load(directory / ("constant" if method == LAST else "decayed") / f"step_{step}.pt")
    settings = {"best": 1, "by": "val_loss"} if method == BEST else AVERAGES[method]
    with tempfile.TemporaryDirectory() as scratch:
        return lm.load(ckptd.average(directory / "constant", f"{scratch}/out.pt", to_step=step, **settings))


def measure(text_directory: Path, runs: Path, seed: int) -> tuple[Losses, Losses]:
    """The losses on the validation split and on the test split. A seed that has been trained is reused."""
    torch.set_num_threads(1)
    text, directory = lm.read_text(text_directory), runs / f"seed_{seed}"
    if not (directory / "constant" / f"step_{lm.STEPS}.pt").exists():
        print(f"training with seed {seed}", file=sys.stderr)
        lm.train(directory, text, seed)
    reported = {(method, end) for method in (LAST, BEST, DECAYED, *AVERAGES) for end in lm.DECAY_ENDS}
    plotted = {
        (method, step)
        for method in PLOTTED
        for step in range(2 * PLOT_EVERY, lm.STEPS + 1, PLOT_EVERY)
        if AVERAGES.get(method, {}).get("last", 1) * lm.SAVE_EVERY <= step
    }
    validation, test = {}, {}
    for key in sorted(reported | plotted):
        model = model_of(directory, *key)
        validation[key] = lm.score(model, text.validation)
        if key in reported:
            test[key] = lm.score(model, text.test)
    for end in lm.DECAY_ENDS:
        chosen = min(AVERAGES, key=lambda method: validation[method, end])
        print(f"seed {seed}, step {end}: validation chose {chosen}", file=sys.stderr)
        test[CHOSEN, end] = test[chosen, end]
    return validation, test


def print_table(seeds: list[Losses]) -> None:
    print(f"| Model | {' | '.join(f'At step {end:,}' for end in lm.DECAY_ENDS)} |")
    print(f"|---|{'--:|' * len(lm.DECAY_ENDS)}")
    for method in (LAST, BEST, *AVERAGES, CHOSEN, DECAYED):
        columns = ([losses[method, end] for losses in seeds] for end in lm.DECAY_ENDS)
        cells = (f"{statistics.mean(each):.3f} ± {statistics.stdev(each):.3f}" for each in columns)
        print(f"| {method} | {' | '.join(cells)} |")
    print(f"\nTest loss in nats a byte: mean ± standard deviation over {len(seeds)} seeds.")
    for rival in (LAST, DECAYED):
        gaps = [losses[CHOSEN, end] - losses[rival, end] for losses in seeds for end in lm.DECAY_ENDS]
        print(f"The chosen average less {rival.lower()}: {min(gaps):+.3f} to {max(gaps):+.3f}.")


def plot(seeds: list[Losses], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for method in (*PLOTTED, DECAYED):
        steps = sorted(step for each, step in seeds[0] if each == method)
        means = [statistics.mean(losses[method, step] for losses in seeds) for step in steps]
        axes.plot(steps, means, "k*" if method == DECAYED else ".-", label=method)
    axes.set(xlabel=f"Step, with a save every {lm.SAVE_EVERY}", ylabel="Validation loss, nats a byte")
    axes.legend()
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="where to train; it takes 100 MB a seed")
    parser.add_argument("--text", type=Path, default=TEXT, help="a directory of .txt files")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    if arguments.seeds < 2:
        parser.error("a spread needs at least two seeds")
    if not arguments.text.is_dir():
        parser.error(f"{arguments.text} is no directory: install python3.11-doc, or give --text")
    with ProcessPoolExecutor(arguments.seeds) as pool:
        measured = list(pool.map(partial(measure, arguments.text, arguments.runs), range(arguments.seeds)))
    print_table([test for _, test in measured])
    if arguments.plot:
        plot([validation for validation, _ in measured], arguments.plot)


if __name__ == "__main__":
    main()
