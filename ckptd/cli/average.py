"""`ckptd average`."""

import shlex
from pathlib import Path
from typing import Any

import click

from ckptd.cli import options
from ckptd.cli.output import print_path


def _weights(text: str) -> str | list[float]:
    try:
        return [float(number) for number in text.replace(",", " ").strip("[]").split()]
    except ValueError:
        return text


def _command(text: str) -> list[str]:
    return shlex.split(text)


@click.command()
@click.argument("paths", nargs=-1, required=True, type=options.PATH, metavar="FILE...|RUN...")
@click.option("-o", "--out", required=True, type=options.PATH, help="The file or directory to write.")
@click.option("--last", metavar="N|auto", help="The newest N of each run.")
@click.option("--best", type=int, metavar="N", help="The best N of each run.")
@click.option("--by", metavar="METRIC[:min|:max]", help="The metric for --best, --soup and --last auto.")
@click.option(
    "--weights",
    type=_weights,
    default="uniform",
    metavar="SCHEME|A,B,...",
    help="uniform, linear, ema, one_minus_sqrt, or a number for each input, oldest first.",
)
@click.option("--decay", type=float, help="For ema: the share that older inputs keep at each step.")
@click.option("--stride", type=int, metavar="STEPS", help="The least number of steps between inputs.")
@click.option("--from-step", type=int, metavar="STEP", help="Use no checkpoint before this step.")
@click.option("--to-step", type=int, metavar="STEP", help="Use no checkpoint after this step.")
@click.option("--running", type=click.Choice(["mean", "ema"]), help="Fold in every checkpoint, one by one.")
@click.option("--soup", type=click.Choice(["greedy"]), help="Keep each candidate that does not hurt.")
@click.option("--evaluate", type=_command, metavar="COMMAND", help="Scores {checkpoint}. No shell is used.")
@click.option("--max-evaluations", type=int, metavar="N", help="The cap of a search.  [default: 10]")
@click.option(
    "--contents",
    type=click.Choice(["model", "weights", "full"]),
    default="model",
    show_default=True,
    help="The newest input less its optimizer, the bare weights, or everything.",
)
@click.option(
    "--weights-key", multiple=True, metavar="KEY", help="Where the weights are, if ckptd cannot tell."
)
@options.series
@options.config
def average(paths: tuple[Path, ...], out: Path, **settings: Any) -> None:
    """Make one average, with no daemon."""
    from ckptd.api import averages

    print_path(averages.average(paths, out, **settings))
