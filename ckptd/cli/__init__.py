"""The command line: one module a command, each loaded only when it is asked for."""

import os
import sys
from importlib import import_module

import click

# Each name is a command, and the module of this package that holds it.
_COMMANDS = {
    "watch": "watch",
    "plan": "plan",
    "average": "average",
    "best": "picks",
    "latest": "picks",
    "pin": "pin",
    "unpin": "pin",
    "trash": "trash",
    "check": "check",
    "service": "service",
    "compat": "compat",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"ckptd.cli.{_COMMANDS[cmd_name]}"), cmd_name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ckptd", message="ckptd %(version)s")
def ckptd() -> None:
    """Keep the checkpoints that matter, remove the rest, and keep averaged models up to date."""


def main() -> None:
    from ckptd.model.errors import CkptdError, UsageError, explained

    try:
        ckptd(prog_name="ckptd")
    except BrokenPipeError:
        os._exit(0)
    except (CkptdError, OSError) as error:
        from ckptd.model.text import printable

        for line in explained(error).split("\n"):
            click.echo(f"ckptd: {printable(line)}", err=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)
