"""Tells systemd that the daemon is ready, what it is doing, and that its watches still make progress."""

import math
import os
import socket
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from systemd_watchdog.systemd_watchdog import WatchDog

from ckptd.daemon.events import Level
from ckptd.daemon.roles import RoleKind
from ckptd.daemon.supervisor import Supervisor
from ckptd.model.text import counted, listed, printable

_STATUS_EVERY = 3.0
_PINGS_PER_TIMEOUT = 4
# One datagram holds 4096 bytes at most.
_MAX_STATUS_CHARACTERS = 800
_NOT_ACTED_ON: dict[RoleKind, str] = {
    "standing by": "left to another daemon",
    "conflict": "held under another policy",
    "skipped": "skipped",
}
_STATES = {
    "reloading": "RELOADING=1",
    "reloaded": "READY=1",
    "reload failed": "READY=1",
    "stopping": "STOPPING=1",
}


class _Manager(WatchDog):
    def tell(self, state: str) -> bool:
        """Returns False if systemd is busy or gone, which is no reason to stop watching."""
        with suppress(OSError):
            self._send(f"{state}\n")
            return True
        return False


class Notifier:
    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.settimeout(1.0)
        self._manager = _Manager(self._socket)
        wanted = "WATCHDOG_USEC" in os.environ
        self._ping_every = self._manager.timeout_td.total_seconds() / _PINGS_PER_TIMEOUT if wanted else None
        self._ready = False
        self._status = ""
        self._status_at = self._pinged_at = -math.inf

    def event(self, level: Level, name: str, fields: Mapping[str, Any]) -> None:
        if name in _STATES:
            self._manager.tell(_STATES[name])

    def tick(self, supervisor: Supervisor) -> None:
        now = time.monotonic()
        # The first scan may take longer than systemd waits for a start.
        self._ready = self._ready or self._manager.tell("READY=1")
        if now - self._status_at > _STATUS_EVERY:
            self._status_at = now
            if (status := _status(supervisor)) != self._status and self._manager.tell(f"STATUS={status}"):
                self._status = status
        if self._ping_every is None:
            return
        # One live watch is enough: a restart would not mend another's hung mount.
        beats = [watcher.beat_at for watcher in supervisor.watchers.values()]
        alive = max(beats, default=now) > self._pinged_at
        if alive and now - self._pinged_at >= self._ping_every and self._manager.tell("WATCHDOG=1"):
            self._pinged_at = now
            # An idle watch is woken, so that it has shown a sign of life before the next ping is due.
            supervisor.wake()

    def close(self) -> None:
        self._socket.close()


def _status(supervisor: Supervisor) -> str:
    roles, watchers = supervisor.roles(), supervisor.watchers
    kinds = Counter(each.kind for each in roles)
    checkpoints = sum(each.checkpoints for each in roles if each.kind == "acting")
    parts = [f"Watching {counted(kinds['acting'], 'run')} with {counted(checkpoints, 'checkpoint')}"]
    parts += (f"{kinds[kind]} {words}" for kind, words in _NOT_ACTED_ON.items() if kinds[kind])
    if not all(watcher.scanned for watcher in watchers.values()):
        parts.append("the first scan is under way")
    if jobs := len(supervisor.queue.running()) + supervisor.queue.waiting():
        parts.append(f"{counted(jobs, 'job')} to do")
    if stalled := [path for path in watchers if supervisor.is_stalled(path)]:
        parts.append(f"no answer from {listed(stalled, 3)}")
    return printable("; ".join(parts))[:_MAX_STATUS_CHARACTERS]
