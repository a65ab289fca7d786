"""Sets structlog up: readable lines, or JSON, on standard error."""

import logging
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import click
import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from ckptd.model.layout import STATE
from ckptd.model.text import (
    counted,
    duration_text,
    for_json,
    printable,
    score_text,
    short,
    size_text,
    steps_text,
)

_SYSLOG_PRIORITY = {"debug": 7, "info": 6, "warning": 4, "error": 3}
_PATHS = ("root", "run", "checkpoint", "output", "file", "path")
_DURATIONS = {"retry_in": "retry in", "idle_seconds": "no save for"}
_COLOURS = {"warning": "yellow", "error": "red"}


class _Writer:
    """Looks `sys.stderr` up at each line, since the live view swaps it. A closed pipe stops nothing."""

    def __init__(self, _: object = None) -> None:
        self.debug = self.info = self.warning = self.error = self._write

    def _write(self, line: str) -> None:
        with suppress(OSError):
            sys.stderr.write(f"{line}\n")
            sys.stderr.flush()


def _detail(key: str, value: Any) -> str:
    if key == "bytes":
        return size_text(value)
    if key == "steps":
        return steps_text(value)
    if key == "checkpoints" and isinstance(value, int):
        return counted(value, "checkpoint")
    if key in _DURATIONS:
        return f"{_DURATIONS[key]} {duration_text(max(0, value))}"
    if key == "metrics":
        return ", ".join(f"{name} {score_text(score)}" for name, score in value.items())
    if key in ("trainer", "checkpoints"):
        return str(value)
    label = key.replace("_", " ")
    return label if value is True else f"{label} {score_text(value) if isinstance(value, float) else value}"


def sentence(fields: Mapping[str, Any]) -> str:
    """An event's fields for a person: what it is about, why, and the rest in brackets."""
    rest = {key: value for key, value in fields.items() if value != ""}
    paths = [rest.pop(key) for key in _PATHS if key in rest]
    # A path in a run, or in its home, names the run too.
    subject = ", ".join(
        short(path)
        for path in paths
        if not any(each.startswith((f"{path}/", f"{path}{STATE}/")) for each in paths)
    )
    if "count" in rest and "checkpoints" in rest:
        subject = " in ".join(filter(None, (counted(rest.pop("count"), "checkpoint"), subject)))
    if "metric" in rest:
        rest["metrics"] = {rest.pop("metric"): rest.pop("score")}
    words = [rest.pop(key) for key in ("reason", "policy") if key in rest]
    details = ", ".join(_detail(key, value) for key, value in rest.items())
    said = ": ".join(filter(None, (subject, *words)))
    return printable(f"{said} ({details})" if said and details else said or details)


class _Readable:
    def __init__(self, colours: bool) -> None:
        self._colours = colours
        self._root_policies: dict[str, str] = {}

    def _styled(self, words: str, **style: Any) -> str:
        return click.style(words, **style) if self._colours and words else words

    def __call__(self, _: WrappedLogger, __: str, fields: EventDict) -> str:
        name, level = fields.pop("event"), fields.pop("level")
        when, trace = fields.pop("timestamp", ""), fields.pop("exception", "")
        if name == "watching":
            self._root_policies[fields["root"]] = fields["policy"]
        elif name == "run":
            above = map(str, (run := PurePath(fields["run"]), *run.parents))
            if fields["policy"] == next(filter(None, map(self._root_policies.get, above)), None):
                del fields["policy"]
        title = f"{level}: {name}" if level in _COLOURS and name != level else name
        parts = self._styled(when, dim=True), self._styled(f"{title:8}", fg=_COLOURS.get(level), bold=True)
        line = " ".join(filter(None, (*parts, sentence(fields)))).rstrip()
        return "\n".join((line, *map(printable, trace.splitlines())))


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
        processors += [structlog.processors.TimeStamper("iso"), lambda _, __, event: for_json(event)]
        render = structlog.processors.JSONRenderer()
    else:
        if not journal:
            processors.append(structlog.processors.TimeStamper("%Y-%m-%d %H:%M:%S", utc=False))
        render = _Readable(colours=sys.stderr.isatty() and not os.environ.get("NO_COLOR"))
    structlog.configure(
        processors=[*processors, _with_priority(render) if journal else render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=_Writer,
        cache_logger_on_first_use=True,
    )
    # Libraries' own lines would break the format, and what matters in them is reported as events.
    logging.getLogger().addHandler(logging.NullHandler())
