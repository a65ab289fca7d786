"""Times scans and first reads of logs, side by side with another checkout, and prints Markdown tables.

    git archive --prefix=old/ COMMIT ckptd | tar -x -C /tmp
    python benchmarks/watching_speed.py [scans] [logs] --against /tmp/old

The two take turns on the same data. The page cache is warm, and every fsync is counted.
"""

import argparse
import compileall
import os
import resource
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from watching_rig import EVENTS, LOGS, Daemon, Run, run_with_long_log, trained_checkpoint

import ckptd

SAVES = 20
FLAGS = ("--max-save", SAVES, "--best-by", "val_loss")


def command_of(checkout):
    """Workers inherit the path from the process that starts them."""
    start = f"import sys; sys.path.insert(0, {str(checkout)!r}); from ckptd.cli import main; main()"
    return [sys.executable, "-c", start]


def table(title, figures, form, ratio):
    """`figures` holds, by measure and then by checkout, the wall and processor figures of each repeat."""
    print(f"\n{title}\n\n| Measure | This checkout | The other | {ratio} | The same by processor time |")
    print("|---|--:|--:|--:|--:|")
    for measure, by_checkout in figures.items():
        medians = [list(map(statistics.median, zip(*each, strict=True))) for each in by_checkout.values()]
        cells = [form.format(each[0]) for each in medians]
        cells += [f"{own / other:.2f}" for own, other in zip(*medians, strict=True)] if medians[1:] else []
        print(f"| {' | '.join([measure, *cells, '', '', ''][:5])} |", flush=True)


def scans(scratch, checkouts, options):
    figures = defaultdict(lambda: defaultdict(list))

    def scan(measure, root, checkout, *, until_done=False):
        os.sync()
        with Daemon(root, *FLAGS, command=command_of(checkout)) as daemon:
            took = daemon.next("scanned") - daemon.started
            figures[measure][checkout].append((took, daemon.processor_seconds()))
            if until_done:
                for _ in range(options.runs):
                    daemon.next("average")
                daemon.rest(1)

    roots = {checkout: scratch / f"root-{n}" for n, checkout in enumerate(checkouts)}
    for root in roots.values():
        for n in range(options.runs):
            Run(root / f"group_{n // 50}" / f"run_{n}", SAVES, contents=trained_checkpoint)
    (empty := scratch / "empty").mkdir()
    for turn in range(1, options.repeats + 1):
        for checkout, root in roots.items():
            for state in [*root.glob("*/*/.ckptd"), *root.glob("*/*/averaged")]:
                shutil.rmtree(state)
            scan("Start-up alone, with no run", empty, checkout)
            scan("First scan", root, checkout, until_done=turn == options.repeats)
    for _ in range(options.repeats):
        for checkout, root in roots.items():
            scan("Warm restart", root, checkout)
    title = f"{options.runs:,} runs of {SAVES} checkpoints and a log, from the start of the process."
    table(title, figures, "{:.2f} s", "This ÷ the other")


def best(checkout, run):
    def processor_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    started, before = time.perf_counter(), processor_seconds()
    command = [*command_of(checkout), "best", run.path, "--by", "val_loss"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert printed.strip() == str(run.checkpoint(run.step))
    return time.perf_counter() - started, processor_seconds() - before


def logs(scratch, checkouts, options):
    figures = defaultdict(lambda: defaultdict(list))
    for suffix in (*LOGS, EVENTS):
        short = run_with_long_log(scratch / f"short-{suffix}", suffix, 10_000, stride=50)
        long = run_with_long_log(scratch / f"long-{suffix}", suffix, options.megabytes * 1e6)
        megabytes = (long.path / f"train.{suffix}").stat().st_size / 1e6
        for _ in range(options.repeats):
            for checkout in checkouts:
                pairs = zip(best(checkout, long), best(checkout, short), strict=True)
                figures[f"`.{suffix}`"][checkout].append(
                    [megabytes / (all_ - start) for all_, start in pairs]
                )
    title = f"`ckptd best` on a log of {options.megabytes:g} MB, less its time on a short one."
    table(title, figures, "{:.1f} MB/s", "This ÷ the other")


def main():
    cases = {"scans": scans, "logs": logs}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="scans or logs; by default both")
    parser.add_argument("--against", type=Path, metavar="DIR", help="a directory that holds another `ckptd/`")
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--megabytes", type=float, default=30)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--directory", type=Path, help="where the data goes")
    options = parser.parse_args()
    if unknown := set(options.cases) - cases.keys():
        parser.error(f"there is no case {min(unknown)}")
    if options.against and not (options.against / "ckptd/__init__.py").exists():
        parser.error(f"{options.against} holds no package ckptd")
    checkouts = [Path(ckptd.__file__).parents[1], *([options.against.resolve()] if options.against else [])]
    for checkout in checkouts:
        # As an install does. An editable one may have no bytecode.
        compileall.compile_dir(checkout / "ckptd", quiet=1)
    for name in options.cases or cases:
        with TemporaryDirectory(prefix="ckptd-bench-", dir=options.directory) as scratch:
            os.environ["XDG_CONFIG_HOME"] = scratch
            cases[name](Path(scratch).resolve(), checkouts, options)


if __name__ == "__main__":
    main()
