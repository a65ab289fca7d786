"""`ckptd watch`."""

import sys
from pathlib import Path
from typing import Any

import click

from ckptd.cli import options


@click.command()
@click.argument("paths", nargs=-1, type=options.PATH, metavar="[PATH]...")
@options.config
@options.policy
@click.option("--dry-run", is_flag=True, help="Log what would happen, and change nothing.")
@click.option("--once", is_flag=True, help="Do all that is due, jobs included, and exit.")
@click.option("--poll", is_flag=True, help="Poll instead of waiting for events.")
@click.option("--log-format", type=click.Choice(["text", "json"]), default="text", help="How log lines look.")
@click.option("-v", "--verbose", is_flag=True, help="Also log each job.")
@click.option("-q", "--quiet", is_flag=True, help="Log only warnings and errors.")
def watch(
    paths: tuple[Path, ...],
    config: Path | None,
    dry_run: bool,
    once: bool,
    poll: bool,
    log_format: str,
    verbose: bool,
    quiet: bool,
    **policy: Any,
) -> None:
    """Keep, remove and average as checkpoints appear."""
    import logging

    from ckptd.config.setup import Setup, policy_flags
    from ckptd.daemon import logs
    from ckptd.daemon.monitors import monitors_for
    from ckptd.daemon.supervisor import Supervisor

    setup = Setup(paths, config, policy_flags(**policy))
    warnings = setup.check(config_paths=once)
    level = logging.DEBUG if verbose else logging.WARNING if quiet else logging.INFO
    logs.configure(as_json=log_format == "json", level=level)
    supervisor = Supervisor(setup, dry_run=dry_run, once=once, poll=poll)
    for warning in warnings:
        supervisor.events.emit("warning", "warning", reason=warning)
    sys.exit(supervisor.run(monitors_for(supervisor)))
