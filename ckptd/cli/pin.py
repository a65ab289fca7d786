"""`ckptd pin` and `ckptd unpin`."""

from pathlib import Path

import click

from ckptd.cli import options

_checkpoints = click.argument(
    "checkpoints", nargs=-1, required=True, type=options.PATH, metavar="CHECKPOINT..."
)


@click.command()
@_checkpoints
@options.config
def pin(checkpoints: tuple[Path, ...], config: Path | None) -> None:
    """Keep a checkpoint whatever the rules say."""
    from ckptd.api import pinning
    from ckptd.model.text import printable

    for checkpoint in checkpoints:
        path, done = pinning.pin(checkpoint, config)
        click.echo(f"{done}: {printable(path)}")


@click.command()
@_checkpoints
@options.config
def unpin(checkpoints: tuple[Path, ...], config: Path | None) -> None:
    """Let the rules decide about a checkpoint again.

    Given a run or a root, it unpins every checkpoint there.
    """
    from ckptd.api import pinning
    from ckptd.model.text import printable

    for checkpoint in checkpoints:
        for path, done in pinning.unpin(checkpoint, config):
            click.echo(f"{done}: {printable(path)}")
