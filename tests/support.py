"""Real checkpoints, real commands and real daemons for the tests."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

CKPTD = str(Path(sys.executable).with_name("ckptd"))
# A minute ago: long settled, and recent enough for every rule that counts time.
SETTLED = time.time() - 60
# `conftest.py` sets these for each test, by its marks.
IN_PROCESS, MAY_ROTATE = True, False


@cache
def memory():
    """A directory where a sync costs nothing. None if there is no roomy one, as in most containers."""
    place = "/dev/shm"
    is_fit = os.access(place, os.W_OK) and not os.statvfs(place).f_flag & os.ST_NOEXEC
    return place if is_fit and shutil.disk_usage(place).free > 2e9 else None


def save(path, value, *, at=None, size=4, fresh=False, **extra):
    """A torch checkpoint whose every weight is `value`. Unless it is `fresh`, it has already settled."""
    import torch

    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    weights = {"fc.weight": torch.full((size, 4), float(value)), "fc.bias": torch.full((4,), float(value))}
    moments = {
        0: {"step": torch.tensor(1.0), "exp_avg": torch.ones(size, 4), "exp_avg_sq": torch.ones(size, 4)}
    }
    optimizer = {"state": moments, "param_groups": [{"lr": 0.1, "params": [0]}]}
    torch.save({"model": weights, "optimizer": optimizer, **extra}, path)
    if not fresh:
        backdate(path, time.time() - 30 if at is None else at)
    return path


def save_directory(run, step):
    """A settled checkpoint as Transformers lays it out, whose every weight is the step."""
    import torch
    from safetensors.torch import save_file

    directory = run / f"checkpoint-{step}"
    directory.mkdir(parents=True)
    save_file({"fc.weight": torch.full((2, 2), float(step))}, directory / "model.safetensors")
    (directory / "config.json").write_text("{}")
    (directory / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": []}))
    backdate(directory, SETTLED + step)
    return directory


def backdate(path, at):
    for each in (path, *(Path(path).rglob("*") if Path(path).is_dir() else ())):
        os.utime(each, (at, at))


def make_run(run, steps, losses=None, **options):
    """`ckpt_N.pt` holds the weight N. With `losses`, `log.csv` has each one's `val_loss`."""
    run = Path(run)
    for index, step in enumerate(steps):
        save(run / f"ckpt_{step}.pt", step, at=SETTLED + index / 100, **options)
    if losses is not None:
        rows = "".join(f"{step},{loss}\n" for step, loss in zip(steps, losses, strict=False))
        (run / "log.csv").write_text(f"step,val_loss\n{rows}")
    return run


def beside(run):
    name = Path(run).name
    return Path(run).with_name(f"{'.' * name[-1].isdigit()}{name}.ckptd")


def home_of(run):
    """The directory that holds the run's `.ckptd/` and `averaged/` by now."""
    return beside(run) if beside(run).exists() else Path(run)


def steps_in(run):
    return sorted(int(path.stem.rpartition("_")[2]) for path in Path(run).glob("ckpt_*.pt"))


def weight_of(path):
    import torch

    return torch.load(path, weights_only=True)["model"]["fc.weight"].mean().item()


def manifest_of(output):
    """None until it exists."""
    path = Path(f"{output}.json")
    return json.loads(path.read_text()) if path.exists() else None


def _not_rotating(arguments):
    """What the fixture `no_rotation` does, for a command in another process."""
    has_policy = arguments[:1] == ["watch"] or (
        arguments[:1] == ["plan"] and {"-c", "--max-save"} & set(arguments)
    )
    return [*arguments, "--set", "rotates=false"] if has_policy and not MAY_ROTATE else arguments


def ckptd(*arguments, status=0, **options):
    """Run a command, and check its exit status.

    It runs in this process, with its jobs done in line. It is the installed command, with real workers, in a
    test marked `slow` or `installed`, and with any option of `subprocess.run` but `cwd`.
    """
    arguments = list(map(str, arguments))
    if IN_PROCESS and options.keys() <= {"cwd"}:
        from tests.inprocess import command

        done = command(arguments, **options)
    else:
        done = subprocess.run([CKPTD, *_not_rotating(arguments)], capture_output=True, text=True, **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert status is None or done.returncode == status, done.stdout + done.stderr
    return done


def once(*arguments, **options):
    """`ckptd watch --once`. Returns its events."""
    done = ckptd("watch", "--once", "--log-format", "json", *arguments, **options)
    return [json.loads(line) for line in done.stderr.splitlines() if line.startswith("{")]


def plan(*arguments):
    """The runs of `ckptd plan --json`."""
    return json.loads(ckptd("plan", "--json", *arguments).stdout)["runs"]


def examples(count):
    """How many generated cases to try: `count` in `make test`, and a quarter of it in `make quick`."""
    from hypothesis import settings

    return math.ceil(count * settings.default.max_examples / 100)


def wait_for(condition, what="the condition", timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.02)
    return result


class DaemonLog:
    """What a running daemon has said so far."""

    def __init__(self):
        self.events = []
        self.lines = []

    def seen(self, name, **fields):
        return [each for each in self.events if each["event"] == name and fields.items() <= each.items()]

    def wait_for(self, condition, **options):
        return wait_for(condition, lambda: f"the daemon, which said:\n{''.join(self.lines[-40:])}", **options)

    def wait_for_event(self, name, **fields):
        return self.wait_for(lambda: self.seen(name, **fields))[-1]


class Daemon(DaemonLog):
    """`ckptd watch` in a process of its own. Its log is collected in `events`."""

    def __init__(self, *arguments, prefix=(), **options):
        super().__init__()
        command = [
            *prefix,
            CKPTD,
            *_not_rotating(["watch", "-v", "--log-format", "json", *map(str, arguments)]),
        ]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.process.stderr as log:
            for line in log:
                self.lines.append(line)
                if line.startswith("{"):
                    self.events.append(json.loads(line))

    def workers(self):
        import psutil

        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                found += [child] if "spawn_main" in " ".join(child.cmdline()) else []
        return found

    def stop(self, number=signal.SIGTERM):
        """Returns its exit status."""
        self.process.send_signal(number)
        status = self.process.wait(60)
        self._reader.join(60)
        return status
