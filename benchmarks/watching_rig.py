"""What `watching.py` measures with: runs on the disk, and the installed daemon with its log."""

import io
import json
import os
import struct
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from datetime import datetime
from functools import cache
from itertools import count
from pathlib import Path

import google_crc32c
import psutil
import torch
from tensorboard.compat.proto.event_pb2 import Event

CKPTD = str(Path(sys.executable).with_name("ckptd"))
STRIDE = 100
PATIENCE = 900
EVENTS = "tfevents"
# By suffix: the header, the row of each training step, and the row of a validation.
LOGS = {
    "jsonl": (
        "",
        '{{"step": {0}, "epoch": {2}, "loss": {1:.6f}, "grad_norm": {3:.6f}, "lr": 3e-05}}\n',
        '{{"step": {0}, "epoch": {2}, "val_loss": {1}}}\n',
    ),
    "csv": (
        "step,epoch,loss,grad_norm,lr,val_loss\n",
        "{0},{2},{1:.6f},{3:.6f},3e-05,\n",
        "{0},{2},,,,{1}\n",
    ),
    "log": (
        "",
        "2026-01-01 12:00:00 INFO epoch {2} step {0} loss {1:.6f} grad_norm {3:.6f} lr 3e-05\n",
        "2026-01-01 12:00:00 INFO epoch {2} step {0} val_loss {1:.12f}\n",
    ),
}


@cache
def small_checkpoint():
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    buffer = io.BytesIO()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, buffer)
    return buffer.getvalue()


@cache
def _training():
    model = torch.nn.Linear(8, 8)
    return model, torch.optim.Adam(model.parameters())


@cache
def trained_checkpoint(step):
    """As small, but each step's has its own weights, step and loss, as a trainer's has."""
    model, optimizer = _training()
    optimizer.zero_grad()
    (loss := model(torch.ones(8)).square().sum()).backward()
    optimizer.step()
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "step": step,
        "loss": loss.item(),
    }
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


class Run:
    """A training run whose every save scores better than the last. Its first saves are a day old."""

    def __init__(self, path, saves, scored=True, stride=STRIDE, contents=lambda step: small_checkpoint()):
        self.path, self.scored, self.stride = path, scored, stride
        self.step = saves * stride
        path.mkdir(parents=True)
        steps = range(stride, self.step + 1, stride)
        for at, step in enumerate(steps, int(time.time()) - 86_400):
            self.checkpoint(step).write_bytes(contents(step))
            os.utime(self.checkpoint(step), (at, at))
        if scored:
            (path / "log.csv").write_text("step,val_loss\n" + "".join(f"{n},{1 / n}\n" for n in steps))

    def checkpoint(self, step):
        return self.path / f"ckpt_{step}.pt"

    def log(self, text, name="log.csv"):
        with (self.path / name).open("a") as file:
            file.write(text)

    def save(self, rename=True):
        """Returns when the new checkpoint was whole."""
        self.step += self.stride
        if self.scored:
            self.log(f"{self.step},{1 / self.step}\n")
        written = self.path / "save.tmp" if rename else self.checkpoint(self.step)
        written.write_bytes(small_checkpoint())
        finished = time.time()
        if rename:
            written.rename(self.checkpoint(self.step))
        return finished


def _record(step, tag, value):
    """A scalar as TensorBoard's writers store it."""

    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    event = Event(wall_time=time.time() - 90_000, step=step)
    event.summary.value.add(tag=tag, simple_value=value)
    return checked(struct.pack("<Q", event.ByteSize())) + checked(event.SerializeToString())


def _epoch_of_log(suffix, epoch, steps):
    rows, last = [(n, 2 + n % 997 / 997, n % 89 / 89) for n in steps], steps[-1]
    if suffix == EVENTS:
        tags = ("loss", "grad_norm", "lr")
        records = [
            _record(n, *each) for n, *values in rows for each in zip(tags, (*values, 3e-5), strict=True)
        ]
        return b"".join([*records, _record(last, "val_loss", 1 / last)])
    header, training, validation = LOGS[suffix]
    lines = [training.format(n, loss, epoch, norm) for n, loss, norm in rows]
    return "".join([header * (not epoch), *lines, validation.format(last, 1 / last, epoch)]).encode()


def run_with_long_log(path, suffix, size, stride=10_000):
    """A log of at least `size` bytes with a row at each step, and a save at each of its rare validations."""
    log = path.with_name(f"train.{suffix}")
    with log.open("wb") as file:
        for epoch in count():
            file.write(_epoch_of_log(suffix, epoch, range(epoch * stride + 1, (epoch + 1) * stride + 1)))
            if file.tell() >= size:
                break
    run = Run(path, epoch + 1, scored=False, stride=stride)
    log.rename(path / log.name)
    return run


class Daemon:
    """`ckptd watch` in a process of its own. Its log goes to a file, so that nothing holds it up."""

    def __init__(self, root, *flags, command=(CKPTD,)):
        log = root.with_name("events.jsonl")
        self.started = time.time()
        with log.open("w") as file:
            command = [*command, "watch", root, "-v", "--log-format", "json", *map(str, flags)]
            self.process = psutil.Popen(command, stderr=file, stdin=subprocess.DEVNULL)
        self._log, self._rest, self._lines = log.open(), "", deque()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()
        self._log.close()

    def _read(self):
        text = self._log.read()
        if trouble := next((line for line in text.split("\n") if '"level": "error"' in line), None):
            raise RuntimeError(f"the daemon reported {trouble}")
        if self.process.poll() is not None:
            raise RuntimeError(f"the daemon has ended: {text[-2000:]}")
        *lines, self._rest = (self._rest + text).split("\n")
        self._lines += lines
        return bool(text)

    def next(self, name, **fields):
        """The time of the next such event."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            while self._lines:
                if f'"event": "{name}"' in (line := self._lines.popleft()):
                    event = json.loads(line)
                    if all(event[key] == str(value) for key, value in fields.items()):
                        return datetime.fromisoformat(event["timestamp"]).timestamp()
            if not self._read():
                time.sleep(0.02)
        raise TimeoutError(f"the daemon did not say {name} {fields}")

    def rest(self, quiet_for=0.5):
        """Wait until the daemon and its workers have nothing to do. Returns since when that is so."""
        while True:
            since, before = time.time(), self.processor_seconds(workers=True)
            time.sleep(quiet_for)
            if not self._read() and self.processor_seconds(workers=True) - before < 0.01:
                self._lines.clear()
                return since

    def workers(self):
        found = []
        for child in self.process.children():
            with suppress(psutil.NoSuchProcess):
                found += [child] if "spawn_main" in " ".join(child.cmdline()) else []
        return found

    def processor_seconds(self, workers=False):
        """From the kernel's clock of each process, which is finer than the ticks in /proc."""
        processes = [self.process, *(self.process.children() if workers else ())]
        return sum(time.clock_gettime(~each.pid << 3 | 2) for each in processes)

    def megabytes(self):
        return self.process.memory_info().rss / 1e6
