"""Runs the user's hooks, one at a time and in order, on a thread that no watch waits for."""

import json
import signal
import socket
import threading
from collections.abc import Mapping
from datetime import UTC, datetime
from queue import Full, Queue
from typing import Any, NamedTuple

from ckptd.config.daemon import Hooks
from ckptd.daemon.events import Level
from ckptd.daemon.supervisor import Supervisor
from ckptd.model.errors import explained
from ckptd.model.text import for_json
from ckptd.system.command import run_command

MAX_WAITING = 1000
_FINISH_WITHIN = 10.0
_OWN_HOOK = ("average", "best", "diverged", "stalled")


class _Call(NamedTuple):
    hook: str
    config: Hooks
    event: dict[str, Any]


class HookRunner:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._calls: Queue[_Call] = Queue(MAX_WAITING)
        self._overflowing = False
        threading.Thread(target=self._serve, name="hooks", daemon=True).start()

    def event(self, level: Level, name: str, fields: Mapping[str, Any]) -> None:
        # The hook of an average that is still to be scored waits for that, so that it gets the scores.
        if name == "average" and fields.get("evaluating"):
            return
        if name == "average ready":
            level, name = "info", "average"
        hook = f"on_{name}" if name in _OWN_HOOK else "on_error" if level == "error" else ""
        config = self._supervisor.setup.config.hooks
        if not hook or getattr(config, hook) is None:
            return
        now = datetime.now(UTC).isoformat()
        event = {"event": name, "hook": hook, "level": level, "timestamp": now, "host": socket.gethostname()}
        try:
            self._calls.put_nowait(_Call(hook, config, {**fields, **event}))
        except Full:
            if not self._overflowing:
                self._overflowing = True
                self._warn(
                    "hooks dropped", reason=f"{MAX_WAITING} events already wait: make the hooks quicker"
                )

    def _warn(self, name: str, **fields: str) -> None:
        """Never an error, which would call on_error, perhaps for its own failure."""
        self._supervisor.events.emit("warning", name, **fields)

    def _serve(self) -> None:
        while True:
            hook, config, event = self._calls.get()
            try:
                line = json.dumps(for_json(event)) + "\n"
                run_command(getattr(config, hook), config.directory, config.timeout, line.encode())
            except Exception as error:
                self._warn("hook failed", hook=hook, reason=explained(error))
            self._overflowing &= not self._calls.empty()
            self._calls.task_done()

    def tick(self, supervisor: Supervisor) -> None:
        """Hooks follow events alone."""

    def close(self) -> None:
        # Nothing reads signals any more, and a user must be able to cut this wait short.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        waiter = threading.Thread(target=self._calls.join, daemon=True)
        waiter.start()
        waiter.join(None if self._supervisor.shared.once else _FINISH_WITHIN)
        if waiter.is_alive():
            self._warn("hooks dropped", reason=f"{self._calls.unfinished_tasks} had not ended at the stop")
