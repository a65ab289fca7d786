"""`ckptd trash`."""

import sys
from pathlib import Path

import click

from ckptd.cli import options
from ckptd.cli.output import note

_path = click.argument("path", type=options.PATH)


@click.group()
def trash() -> None:
    """List, restore or empty what was removed.

    PATH is a run, a root, or one checkpoint's old path.
    """


@trash.command("list")
@_path
def list_(path: Path) -> None:
    """Show what can still be restored."""
    from ckptd.api import trashes
    from ckptd.model.text import printable

    for each in trashes.find(path):
        click.echo(printable(each.path))


@trash.command()
@_path
def restore(path: Path) -> None:
    """Bring checkpoints back, and pin them."""
    from ckptd.api import trashes
    from ckptd.model.text import printable

    results = list(trashes.restore(path))
    for each, problem in results:
        if problem:
            note(f"ckptd: {problem}")
        else:
            click.echo(f"restored and pinned: {printable(each.path)}")
    if any(not problem for _, problem in results):
        note("A pinned checkpoint stays until `ckptd unpin` lets the rules decide again.")
    elif not results:
        note(f"The trash of {path} is empty.")
    sys.exit(int(any(problem for _, problem in results)))


@trash.command()
@_path
def empty(path: Path) -> None:
    """Delete what is in the trash, for good."""
    from ckptd.api import trashes
    from ckptd.model.text import counted, size_text

    emptied = trashes.empty(path)
    freed = size_text(sum(each.entry.frees for each in emptied))
    click.echo(f"deleted {counted(len(emptied), 'checkpoint')}, which freed {freed}")
