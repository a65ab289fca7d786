"""What the daemon has to say goes to the log, and to whatever monitors it."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

import structlog

Level = Literal["debug", "info", "warning", "error"]


class Listener(Protocol):
    def event(self, level: Level, name: str, fields: Mapping[str, Any]) -> None:
        """Called on any thread. It must not block."""


class Events:
    def __init__(self) -> None:
        self.listeners: Sequence[Listener] = ()
        self._log = structlog.get_logger()
        self._said: set[str] = set()

    def emit(self, level: Level, name: str, /, **fields: Any) -> None:
        """Fields are plain JSON values."""
        getattr(self._log, level)(name, **fields)
        for listener in self.listeners:
            listener.event(level, name, fields)

    def emit_once(self, level: Level, name: str, reason: str) -> None:
        """For what many runs have in common."""
        if reason not in self._said:
            self._said.add(reason)
            self.emit(level, name, reason=reason)

    def trace(self, error: Exception) -> None:
        """Where an error that ckptd did not foresee came from. `-v` shows it."""
        self._log.debug("traceback", exc_info=error)
