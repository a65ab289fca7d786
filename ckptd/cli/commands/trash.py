"""`ckptd trash`."""

import os
import sys
from pathlib import Path

import click

from ckptd.cli import options
from ckptd.cli.output import complain, note, print_json
from ckptd.cli.views.words import command

_path = click.argument("path", type=options.PATH)


@click.group()
def trash() -> None:
    """List, restore or empty what was removed.

    PATH is a run, a root, or one checkpoint's old path.
    """


@trash.command("list")
@_path
@options.as_json
def list_(path: Path, as_json: bool) -> None:
    """Show what can still be restored."""
    from ckptd.api.history import removal_of
    from ckptd.api.trash import entries

    removals = [removal_of(*each) for each in entries.find(path)]
    if as_json:
        print_json({"removals": removals})
    elif removals:
        from ckptd.cli.views.history import trash_view
        from ckptd.cli.views.screen import show

        show(trash_view(removals, path))
    else:
        note(f"The trash of {path} is empty. `{command('history', path)}` shows what has left it.")


@trash.command()
@_path
def restore(path: Path) -> None:
    """Bring checkpoints back, and pin them."""
    from ckptd.api.trash import entries
    from ckptd.model.text import printable

    results = list(entries.restore(path))
    for each, problem in results:
        if problem:
            complain(f"ckptd: {problem}")
        else:
            click.echo(f"restored and pinned: {printable(each.path)}")
    if any(not problem for _, problem in results):
        release = command("unpin", "--restored", path)
        note(f"A restored checkpoint stays until `{release}` lets the rules decide again.")
    elif not results:
        note(f"The trash of {path} is empty.")
    sys.exit(int(any(problem for _, problem in results)))


@trash.command()
@_path
@click.option("-y", "--yes", is_flag=True, help="Do not ask. Only a terminal is asked.")
def empty(path: Path, yes: bool) -> None:
    """Delete what is in the trash, for good."""
    from ckptd.api.trash import entries
    from ckptd.model.text import counted, size_text

    if not yes and os.isatty(0) and os.isatty(2) and (found := entries.find(path)):
        click.confirm(f"Delete {counted(len(found), 'checkpoint')} for good?", abort=True, err=True)
    emptied = entries.empty(path)
    freed = size_text(sum(each.entry.frees for each in emptied))
    click.echo(f"deleted {counted(len(emptied), 'checkpoint')}, which freed {freed}")
