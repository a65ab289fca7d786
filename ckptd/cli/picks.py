"""`ckptd best` and `ckptd latest`."""

from pathlib import Path

import click

from ckptd.cli import options
from ckptd.cli.output import print_path


@click.command()
@click.argument("run", type=options.PATH)
@click.option(
    "--by",
    type=options.metric,
    metavar="METRIC[:min|:max]",
    help="By default, what the run's policy ranks by.",
)
@click.option("--include-averages", is_flag=True, help="Averages that `evaluate` has scored compete too.")
@options.series
@options.config
def best(run: Path, by: str | None, include_averages: bool, series: str | None, config: Path | None) -> None:
    """Print the path of the best checkpoint."""
    from ckptd.api import picks

    print_path(picks.best(run, by, include_averages=include_averages, series=series, config=config))


@click.command()
@click.argument("run", type=options.PATH)
@options.series
@options.config
def latest(run: Path, series: str | None, config: Path | None) -> None:
    """Print the path of the newest complete checkpoint."""
    from ckptd.api import picks

    print_path(picks.latest(run, series=series, config=config))
