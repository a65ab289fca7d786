"""What the daemon has to say goes to the log, and to whatever monitors it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol

import structlog

if TYPE_CHECKING:
    from ckptd.daemon.supervisor import Supervisor

Level = Literal["debug", "info", "warning", "error"]


class Monitor(Protocol):
    """Hooks, systemd, Prometheus and the live view are each one of these."""

    def event(self, level: Level, name: str, fields: Mapping[str, Any]) -> None:
        """Called on any thread. It must not block."""

    def tick(self, supervisor: "Supervisor") -> None:
        """Called on the main thread, about once a second."""

    def close(self) -> None: ...


class Events:
    def __init__(self) -> None:
        self.monitors: list[Monitor] = []
        self._log = structlog.get_logger()

    def emit(self, level: Level, name: str, /, **fields: Any) -> None:
        """Fields are plain JSON values."""
        getattr(self._log, level)(name, **fields)
        for monitor in self.monitors:
            monitor.event(level, name, fields)

    def trace(self, error: Exception) -> None:
        """Where an error that ckptd did not foresee came from. `-v` shows it."""
        self._log.debug("traceback", exc_info=error)
