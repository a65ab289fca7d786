"""`ckptd completion`."""

import os

import click

_SHELLS = ("bash", "zsh", "fish")


@click.command()
@click.argument("shell", type=click.Choice(_SHELLS), required=False)
@click.pass_context
def completion(ctx: click.Context, shell: str | None) -> None:
    """Print the script that turns on tab completion.

    The shell is $SHELL's unless you name it. Put one of the lines below in its start-up file.
    """
    from click.shell_completion import get_completion_class

    script = get_completion_class(shell or os.path.basename(os.environ.get("SHELL", "")))
    if script is None:
        raise click.UsageError(f"name your shell: {', '.join(_SHELLS)}")
    click.echo(script(ctx.find_root().command, {}, "ckptd", "_CKPTD_COMPLETE").source())
