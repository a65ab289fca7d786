"""Times `ckptd du` beside `ckptd plan` on many runs, and beside the system's `du` on many other files.

The commands take turns, with a warm page cache. It prints a Markdown table.
"""

import argparse
import os
import pty
import resource
import statistics
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from watching_rig import CKPTD, Run, trained_checkpoint

SAVES = 20
RULES = ("--max-save", "3", "--best-by", "val_loss")
FILES_A_DIRECTORY = 1000


def timed(command):
    """Seconds on the clock, and of processor time."""
    started, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def compare(title, own, other, repeats):
    turns = [(timed(own), timed(other)) for _ in range(repeats)]
    (wall, processor), (other_wall, other_processor) = (
        map(statistics.median, zip(*side, strict=True)) for side in zip(*turns, strict=True)
    )
    ratios = f"{wall / other_wall:.2f} | {processor / other_processor:.2f}"
    print(f"| {title} | {wall:.1f} s | {other_wall:.1f} s | {ratios} |", flush=True)


def seconds_to_progress(root):
    screen, terminal = pty.openpty()
    started, environment = time.perf_counter(), os.environ | {"TERM": "xterm"}
    with subprocess.Popen([CKPTD, "du", root], stdout=terminal, stderr=terminal, env=environment):
        os.close(terminal)
        shown = b""
        while b"Looking at runs" not in shown:
            shown += os.read(screen, 4096)
        took = time.perf_counter() - started
        with suppress(OSError):
            while os.read(screen, 4096):
                pass
    os.close(screen)
    return took


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--directory", type=Path, help="where the data goes")
    options = parser.parse_args()
    with TemporaryDirectory(prefix="ckptd-bench-", dir=options.directory) as scratch:
        os.environ["XDG_CONFIG_HOME"] = scratch
        runs, files = Path(scratch, "runs"), Path(scratch, "files")
        for n in range(options.runs):
            Run(runs / f"group_{n // 50}" / f"run_{n}", SAVES, contents=trained_checkpoint)
        Run(files / "run", SAVES)
        for n in range(options.files):
            if n % FILES_A_DIRECTORY == 0:
                (directory := files / "images" / f"class_{n // FILES_A_DIRECTORY}").mkdir(parents=True)
            os.mknod(directory / f"image_{n}.jpg")
        print(
            "| Against | `ckptd du` | The other | Ratio | The same by processor time |\n|---|--:|--:|--:|--:|"
        )
        for words, flags in (("no rule", ()), ("a rule", RULES)):
            title = f"`ckptd plan`, {options.runs:,} runs, {words}"
            compare(title, [CKPTD, "du", runs, *flags], [CKPTD, "plan", runs, *flags], options.repeats)
        compare(
            f"`du -s`, {options.files:,} files", [CKPTD, "du", files], ["du", "-s", files], options.repeats
        )
        print(f"\nOn a terminal, progress showed after {seconds_to_progress(runs):.2f} s.")


if __name__ == "__main__":
    main()
