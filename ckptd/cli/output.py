"""Prints results for programs to read, and remarks beside them."""

import json
import math
import os
import sys
from pathlib import Path
from typing import Any

import click

VERBOSITY = "ckptd.verbosity"


def print_path(path: Path) -> None:
    """Its exact bytes for a script. On a terminal, control characters are spelt out."""
    from ckptd.model.text import printable

    click.echo(printable(path) if sys.stdout.isatty() else os.fsencode(path))


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(record: object) -> None:
    """Strict JSON: a score that is NaN or infinite is null."""
    import msgspec

    click.echo(json.dumps(_strict(msgspec.to_builtins(record, enc_hook=os.fspath)), indent=1))


def verbosity() -> int:
    """1 under -v, -1 under -q, and otherwise 0."""
    level: int = click.get_current_context().meta.get(VERBOSITY, 0)
    return level


def complain(text: str) -> None:
    """A warning or an error, on standard error."""
    from ckptd.model.text import printable

    click.echo(printable(text), err=True)


def note(text: str) -> None:
    """A remark for a person, which -q leaves out."""
    if verbosity() >= 0:
        complain(text)
