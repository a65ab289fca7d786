"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)

config = click.option("-c", "--config", type=PATH, metavar="FILE", help="The config file.")
series = click.option("--series", metavar="NAME", help="Which series, where a run has several: G or D.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

_POLICY = (
    click.option(
        "--max-save", type=int, metavar="N", help="Keep the N best, or without --best-by the N newest."
    ),
    click.option(
        "--best-by", multiple=True, metavar="METRIC[:min|:max]", help="Rank by this metric. Repeatable."
    ),
    click.option("--keep-last", type=int, metavar="N", help="Also keep the newest N."),
    click.option("--keep-every", type=int, metavar="N", help="Also keep one checkpoint every N steps."),
    click.option(
        "--average", multiple=True, metavar="SPEC", help="last:N, best:N[:METRIC] or none. Repeatable."
    ),
)


def policy(command: Command) -> Command:
    """The arguments of `config.setup.policy_flags`."""
    for option in reversed(_POLICY):
        command = option(command)
    return command
