"""Counts how many simulated trainings get their true scores, and prints a Markdown table.

    python -m benchmarks.scores [--trainings N] [--first SEED] [--directory DIR]

Run it from the top of the repository, since the trainings are those of `tests/scores/simulator.py`.
Each seed that goes wrong is printed with its faults.
"""

import argparse
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from tests.scores.simulator import simulate

COLUMNS = ("Trainings", "Fully scored", "Wrong", "Wrong, with the files of another training")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainings", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--directory", default="/dev/shm")
    arguments = parser.parse_args()
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for seed in range(arguments.first, arguments.first + arguments.trainings):
        with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
            outcome = simulate(seed, Path(directory))
        columns = [COLUMNS[0], *[COLUMNS[1]] * outcome.is_fully_scored]
        if outcome.faults:
            columns.append(COLUMNS[3 if outcome.has_twin else 2])
            print(f"seed {seed}: {columns[-1]}: {outcome.faults[0]}", file=sys.stderr)
        for row in (outcome.script.seen, "all"):
            counts[row].update(columns)
    print(f"| Seen | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
    for row in ("live", "afterwards", "copy", "all"):
        print(f"| {row} | {' | '.join(f'{counts[row][column]:,}' for column in COLUMNS)} |")


if __name__ == "__main__":
    main()
