"""`ckptd check`."""

from pathlib import Path

import click

from ckptd.cli import options
from ckptd.cli.output import note


@click.command()
@options.config
def check(config: Path | None) -> None:
    """Validate a config, and say what it means."""
    from ckptd.config.setup import Setup
    from ckptd.model.text import printable
    from ckptd.policy.describe import describe

    setup = Setup((), config)
    for root in setup.roots():
        click.echo(printable(f"{root.path}: {describe(root.policy)}"))
    for warning in setup.missing():
        note(f"warning: {warning}")
