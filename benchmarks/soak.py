"""SIGKILL the daemon and its workers at random moments under a live trainer, and count what is lost.

python benchmarks/soak.py [--kills 1000] [--seed 0]
python benchmarks/soak.py --power-cuts 100    in place of that, cuts the power of the guest of .ci/guest
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
import torch

from ckptd.store import journal
from ckptd.store.averages import outputs
from ckptd.store.files.run_directory import RunDirectory
from ckptd.store.homes import existing_home

BEST = 3
SAVE_EVERY = 0.2
CONFIG = f"""
[[watch]]
path = "run"
settle_for = "0.1s"
rotates = false
keep = {{ max_save = {BEST}, best_by = "val_loss", trash_for = "2s" }}
average = [{{ best = {BEST} }}, {{ last = 4 }}, {{ running = "mean" }}]
"""


def train(run: Path, stop, seed: int) -> None:
    """The gradient is constant, so every weight equals the step and any mean can be checked."""
    torch.set_num_threads(1)
    model = torch.nn.Linear(512, 256)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scores = random.Random(seed)
    with open(run / "log.csv", "w", buffering=1) as log:
        log.write("step,val_loss\n")
        for step in range(1, sys.maxsize):
            optimizer.zero_grad()
            (-sum(parameter.sum() for parameter in model.parameters())).backward()
            optimizer.step()
            torch.save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, run / f"step_{step}.pt"
            )
            log.write(f"{step},{scores.random() - step / 100:.6f}\n")
            if stop.wait(SAVE_EVERY):
                return


def value_of(path: Path) -> float | None:
    """The one value that all of a file's weights have. None if it is missing, partial or mixed."""
    try:
        weights = torch.cat([each.flatten() for each in torch.load(path)["model"].values()])
    except Exception:
        return None
    return weights[0].item() if (weights == weights[0]).all() else None


def promised(run: Path) -> set[int]:
    rows = [line.split(",") for line in (run / "log.csv").read_text().split("\n")[1:-1]]
    ranked = sorted(rows, key=lambda row: (float(row[1]), -int(row[0])))
    return {int(step) for step, _ in (*ranked[:BEST], *rows[-4:])}


def faults(run: Path, published: set[Path]) -> Counter[str]:
    found: Counter[str] = Counter()
    home = existing_home(run) or run
    # A newer score may release one while it is read, so it counts only if it is still promised afterwards.
    bad = {step for step in promised(run) if value_of(run / f"step_{step}.pt") != step}
    found["checkpoints lost"] = len(bad & promised(run))
    with RunDirectory(run, home) as directory:
        before = outputs.read(directory, [home / "averaged"])
        published |= set(home.glob("averaged/*.pt"))
        values = {path: value_of(path) for path in published}
        after = outputs.read(directory, [home / "averaged"])
    for path, value in values.items():
        output = before.get(path)
        if value is None:
            found["partial averages"] += 1
        elif output and output.intact and output == after.get(path):
            steps = output.manifest.steps
            found["wrong averages"] += abs(value / (sum(steps) / len(steps)) - 1) > 1e-6
    return found


class Daemon:
    def __init__(self, config: Path, tally: Counter[str], *flags: str) -> None:
        command = [sys.executable, "-m", "ckptd", "watch", "-c", config, "--log-format", "json", *flags]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        self.averaged = threading.Event()
        self.reader = threading.Thread(target=self._read, args=[tally])
        self.reader.start()

    def _read(self, tally: Counter[str]) -> None:
        for line in self.process.stderr:
            with contextlib.suppress(ValueError):
                event = json.loads(line)["event"]
                tally[event] += 1
                if event == "average":
                    self.averaged.set()

    def workers(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self.process.pid).children()
            return [child for child in children if "spawn_main" in " ".join(child.cmdline())]
        return []


def soak(home: Path, kills: int, seed: int) -> tuple[Counter[str], Counter[str]]:
    run, config = home / "run", home / "config.toml"
    run.mkdir()
    config.write_text(CONFIG)
    spawn = multiprocessing.get_context("spawn")
    stop = spawn.Event()
    trainer = spawn.Process(target=train, args=(run, stop, seed), daemon=True)
    trainer.start()
    while not (run / "step_2.pt").exists():
        time.sleep(0.1)

    chance, tally, found, published = random.Random(seed), Counter(), Counter(), set()
    daemon = Daemon(config, tally)
    while tally["daemon kills"] + tally["worker kills"] < kills:
        # Else nearly every kill would fall while a worker is still importing torch.
        if chance.random() < 0.08:
            daemon.averaged.clear()
            found["stalls"] += not daemon.averaged.wait(120)
        time.sleep(chance.expovariate(1 / 0.35))
        workers = daemon.workers()
        if chance.random() < 0.3:
            daemon.process.kill()
            daemon.process.wait()
            # The pipe closes only when every process that the daemon started has ended.
            daemon.reader.join(60)
            found["orphans"] += daemon.reader.is_alive()
            tally["daemon kills"] += 1
            found += faults(run, published)
            daemon = Daemon(config, tally)
        elif workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                chance.choice(workers).kill()
                tally["worker kills"] += 1
            found += faults(run, published)
    stop.set()
    trainer.join()
    daemon.process.terminate()
    daemon.process.wait()
    found["failed last pass"] += Daemon(config, tally, "--once").process.wait() != 0
    found += faults(run, published)

    home = existing_home(run) or run
    saves = tally["saves"] = max(promised(run))
    with RunDirectory(run, home) as directory:
        lines = journal.entries(directory)
    undone = {line.id for line in lines if line.event == "undo"}
    removed = {line.step for line in lines if line.event == "remove" and line.id not in undone}
    present = {int(path.stem.partition("_")[2]) for path in run.glob("step_*.pt")}
    tally["undone"] = len(undone)
    found["removals not on record"] += len(set(range(1, saves + 1)) - present ^ removed)
    found["wrong averages"] += value_of(home / "averaged/running.mean.pt") != (saves + 1) / 2
    leftovers = (*home.glob(".ckptd/staging/*"), *home.glob(".ckptd/trash/*.*"), *home.rglob("*.tmp"))
    found["temporary files left"] += len(leftovers)
    return tally, found


def cut_power(count: int, seed: int) -> int:
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.service.guest import missing
    from tests.service.power_cuts import COMMANDS, PowerCuts

    if reason := missing():
        sys.exit(reason)
    made, interrupted, lost = Counter(), Counter(), Counter()
    with tempfile.TemporaryDirectory() as home:
        cuts = PowerCuts(Path(home), seed)
        try:
            for name in itertools.islice(itertools.cycle(COMMANDS), count):
                made[name] += 1
                try:
                    interrupted[name] += cuts.cut(name)
                except AssertionError as fault:
                    lost[name] += 1
                    print(f"cut {made.total()}, during {name}: {fault}", file=sys.stderr)
        finally:
            cuts.guest.cut_power()
    print("| Command | Power cuts | Before its end | Faults |\n|---|---|---|---|")
    for name in COMMANDS:
        print(f"| {name} | {made[name]} | {interrupted[name]} | {lost[name]} |")
    return int(any(lost.values()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--power-cuts", type=int, default=0)
    flags = parser.parse_args()
    if flags.power_cuts:
        return cut_power(flags.power_cuts, flags.seed)
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as home:
        tally, found = soak(Path(home), flags.kills, flags.seed)
    print(f"| In {(time.monotonic() - started) / 60:.0f} minutes | Count |\n|---|---|")
    for name in ("daemon kills", "worker kills", "saves", "remove", "undone", "average"):
        print(f"| {name} | {tally[name]} |")
    checks = ("checkpoints lost", "partial averages", "wrong averages", "removals not on record")
    for name in (*checks, "temporary files left", "orphans", "stalls", "failed last pass"):
        print(f"| {name} | {found[name]} |")
    return int(any(found.values()))


if __name__ == "__main__":
    sys.exit(main())
