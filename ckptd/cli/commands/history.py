"""`ckptd history`."""

import sys
from pathlib import Path

import click

from ckptd.cli import options
from ckptd.cli.output import print_json


@click.command()
@click.argument("run", type=options.PATH)
@options.as_json
def history(run: Path, as_json: bool) -> None:
    """Show what was removed, why, and how to get it back.

    RUN is a run, a root, or one checkpoint's old path.
    """
    from ckptd.api.history import history as history_of

    found = history_of(run)
    if as_json:
        print_json(found)
    else:
        from ckptd.cli.views.history import history_view
        from ckptd.cli.views.screen import show

        show(history_view(found, run))
    sys.exit(int(bool(found.warnings)))
