"""Sets structlog up: readable lines, or JSON, on standard error."""

import logging
import math
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from ckptd.model.text import printable, size_text

_SYSLOG_PRIORITY = {"debug": 7, "info": 6, "warning": 4, "error": 3}
_PATHS = ("root", "run", "checkpoint", "output", "file", "path")


class _Writer:
    """Looks `sys.stderr` up at each line, since the live view swaps it. A closed pipe stops nothing."""

    def __init__(self, _: object = None) -> None:
        self.debug = self.info = self.warning = self.error = self._write

    def _write(self, line: str) -> None:
        with suppress(OSError):
            sys.stderr.write(f"{line}\n")
            sys.stderr.flush()


def strict(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: strict(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _readable(home: str) -> Processor:
    def processor(_: WrappedLogger, __: str, event: EventDict) -> EventDict:
        if any(str(event.get(key, "")).startswith(f"{event.get('run')}/") for key in _PATHS):
            del event["run"]
        for key, value in event.items():
            if key == "bytes":
                value = size_text(value)
            elif key in _PATHS:
                value = value.removeprefix(home)
            event[key] = value if key == "exception" else printable(value)
        return event

    return processor


def _with_priority(render: Processor) -> Callable[[WrappedLogger, str, EventDict], str]:
    return lambda logger, level, event: f"<{_SYSLOG_PRIORITY[level]}>{render(logger, level, event)!s}"


def _goes_to_journal() -> bool:
    status = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


def configure(*, as_json: bool, level: int) -> None:
    journal = _goes_to_journal()
    processors: list[Processor] = [structlog.processors.add_log_level, structlog.processors.format_exc_info]
    render: Processor
    if as_json:
        processors += [structlog.processors.TimeStamper("iso"), lambda _, __, event: strict(event)]
        render = structlog.processors.JSONRenderer()
    else:
        processors.append(_readable(os.path.join(os.getcwd(), "")))
        if not journal:
            processors.append(structlog.processors.TimeStamper("%Y-%m-%d %H:%M:%S", utc=False))
        colors = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
        render = structlog.dev.ConsoleRenderer(
            colors=colors, sort_keys=False, pad_event_to=12, exception_formatter=structlog.dev.plain_traceback
        )
    structlog.configure(
        processors=[*processors, _with_priority(render) if journal else render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=_Writer,
        cache_logger_on_first_use=True,
    )
    # Libraries' own lines would break the format, and what matters in them is reported as events.
    logging.getLogger().addHandler(logging.NullHandler())
