"""Cuts a guest's power while ckptd removes, restores or pins on ext4, and looks for what was lost."""

import json
import random
import threading
import time
from contextlib import suppress

from tests.service.configs import LIGHT
from tests.service.guest import Guest, GuestDownError
from tests.support import save_directory

STEPS = range(1, 9)
RUN = "/disk/exp/run"
PRUNE = ("watch", "--once", "/disk/exp", "--max-save", 2, "--set", "rotates=false")
# Each command starts from what the one before it left.
COMMANDS = {
    "pin": ("pin", *(f"{RUN}/checkpoint-{step}" for step in (1, 2))),
    "remove": PRUNE,
    "restore": ("trash", "restore", RUN),
}


class PowerCuts:
    def __init__(self, home, seed):
        self._chance = random.Random(seed)
        self.guest = Guest(home)
        for step in STEPS:
            save_directory(self.guest.files / "run", step)
        (self.guest.files / "light.toml").write_text(LIGHT)
        self.guest.start()
        self._fresh_run()
        self._writes = {name: self._run(command) for name, command in COMMANDS.items()}

    def _fresh_run(self):
        self.guest.sh(f"rm -rf /disk/exp; mkdir /disk/exp; cp -a /host/run {RUN}")
        self.guest.sh("cp /host/light.toml /disk/exp/ckptd.toml; sync")

    def _run(self, command, cut_at=None):
        """Returns how often the disk was seen to change. At change number `cut_at`, the power goes."""
        ended, changes = threading.Event(), {self.guest.disk.stat().st_mtime_ns}

        def watch_disk():
            while not ended.is_set():
                changes.add(self.guest.disk.stat().st_mtime_ns)
                if cut_at and len(changes) > cut_at:
                    return self.guest.cut_power()
                time.sleep(0.001)
            return None

        watcher = threading.Thread(target=watch_disk)
        watcher.start()
        try:
            self.guest.ckptd(*command)
        finally:
            ended.set()
            watcher.join()
        return len(changes) - 1

    def cut(self, name):
        """Returns whether the cut fell before the named command's end. A loss fails an assertion."""
        guest, names = self.guest, list(COMMANDS)
        self._fresh_run()
        finished = names[: names.index(name)]
        for each in finished:
            self._run(COMMANDS[each])
        with suppress(GuestDownError):
            self._run(COMMANDS[name], self._chance.randint(1, self._writes[name]))
            finished.append(name)
        guest.cut_power()
        guest.start()

        # What a command had reported as done holds, and so does what the policy keeps, before any repair.
        promised = STEPS if "restore" in finished else [*STEPS[:2], *STEPS[-2:]]
        self._check_whole(promised)
        guest.ckptd(*PRUNE)
        self._check_whole(promised if "pin" in finished else STEPS[-2:])
        # All the rest is in the trash, whole and on record.
        absent = {f"checkpoint-{step}" for step in STEPS} - set(guest.listing(RUN))
        lines = map(json.loads, guest.sh("cat $(find /disk/exp -name journal.jsonl) /dev/null").splitlines())
        last_events = {
            line["name"]: line["event"] for line in lines if line["event"] in ("remove", "undo", "restore")
        }
        assert {name for name, event in last_events.items() if event == "remove"} == absent
        if absent:
            guest.ckptd(*COMMANDS["restore"])
        self._check_whole(STEPS)
        return name not in finished

    def _check_whole(self, steps):
        self.guest.sh(
            "\n".join(f"diff -r /host/run/checkpoint-{step} {RUN}/checkpoint-{step}" for step in steps)
        )
