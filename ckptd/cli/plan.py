"""`ckptd plan`."""

import sys
from pathlib import Path
from typing import Any

import click

from ckptd.cli import options
from ckptd.cli.output import print_json


@click.command()
@click.argument("paths", nargs=-1, type=options.PATH, metavar="[PATH]...")
@options.config
@options.policy
@options.as_json
def plan(paths: tuple[Path, ...], config: Path | None, as_json: bool, **policy: Any) -> None:
    """Show what watch would do now, and why. Writes nothing."""
    from ckptd.api.plans import report
    from ckptd.api.runs import survey_all
    from ckptd.config.setup import Setup, policy_flags

    surveyed = survey_all(Setup(paths, config, policy_flags(**policy)))
    print_json(report(surveyed))
    sys.exit(int(surveyed.failed))
