"""Prints with Rich. Whatever is shown goes through `text`, so a name is never markup or an escape."""

import sys
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.segment import Segment, Segments
from rich.table import Column, Table
from rich.text import Text

from ckptd.cli.views.words import command
from ckptd.model.text import printable

# In a pipe nothing is wrapped, so that grep finds whole lines.
_PIPE_WIDTH = 100_000

STATE_STYLES = {
    "current": "green",
    "frozen": "green",
    "due": "cyan",
    "running": "cyan",
    "waiting": "yellow",
    "failed": "bold red",
}


def text(words: object, style: str = "") -> Text:
    return Text.assemble((printable(words), style))


def prose(words: Text) -> Group:
    """A sentence, which `show` wraps between words."""
    return Group(words)


def warning(words: str) -> Group:
    return prose(text("warning: ", "bold yellow") + text(words))


def advice(purpose: str, *words: str | Path) -> Text:
    return text(f"{purpose}: ") + text(command(*words), "bold")


def table(*headers: str, right: Iterable[str] = (), wrap: Iterable[str] = ()) -> Table:
    """Only the columns in `wrap` give way on a narrow terminal."""
    columns = (
        Column(
            text(header),
            justify="right" if header in right else "left",
            no_wrap=header not in wrap,
            overflow="fold",
        )
        for header in headers
    )
    return Table(*columns, box=None, pad_edge=False, padding=(0, 2, 0, 0), header_style="dim")


def facts(*rows: tuple[str, str | Text]) -> Table:
    """Labels, each with its value."""
    grid = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2, 0, 0))
    for label, value in rows:
        grid.add_row(text(f"  {label}"), value if isinstance(value, Text) else text(value))
    return grid


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


def show(parts: Iterable[RenderableType], *, stderr: bool = False) -> None:
    stream = sys.stderr if stderr else sys.stdout
    console = _Console(stderr=stderr, width=None if stream.isatty() else _PIPE_WIDTH)
    for part in parts:
        if isinstance(part, Text):
            # The terminal wraps it, so a path or a command is copied in one piece.
            console.print(part, soft_wrap=True)
            continue
        for line in console.render_lines(part, pad=False):
            while line and not line[-1].text.strip():
                line.pop()
            if line:
                line[-1] = line[-1]._replace(text=line[-1].text.rstrip())
            console.print(Segments([*line, Segment.line()]))
