"""`ckptd watch`."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from ckptd.cli import options
from ckptd.cli.output import verbosity


@click.command()
@options.paths
@options.config
@options.policy
@click.option("--dry-run", is_flag=True, help="Log what would happen, and change nothing.")
@click.option("--once", is_flag=True, help="Do all that is due, jobs included, and exit.")
@click.option("--drain", is_flag=True, help="Answer SIGTERM with a last pass and its uploads.")
@click.option("--poll", is_flag=True, help="Poll instead of waiting for events.")
@click.option("--plain", is_flag=True, help="Log lines on a terminal too, in place of the live view.")
@click.option("--log-format", type=click.Choice(["text", "json"]), default="text", help="How log lines look.")
@click.option("--log-json", is_flag=True, help="The same as --log-format json.")
def watch(
    paths: tuple[Path, ...],
    config: Path | None,
    dry_run: bool,
    once: bool,
    drain: bool,
    poll: bool,
    plain: bool,
    log_format: str,
    log_json: bool,
    **policy: Any,
) -> None:
    """Keep, remove and average as checkpoints appear.

    Runs are found at any depth below each PATH, new ones too. With no rule, nothing is removed. What is
    removed goes to the run's trash first. A terminal gets a live view; log lines go to standard error.
    """
    import logging

    from ckptd.config.setup import Setup, policy_flags
    from ckptd.daemon import logs
    from ckptd.daemon.monitors import monitors_for
    from ckptd.daemon.supervisor import Supervisor

    setup = Setup(paths, config, policy_flags(**policy))
    warnings = setup.check(config_paths=once)
    setup.require_extras()
    as_json = log_json or log_format == "json"
    level = {1: logging.DEBUG, 0: logging.INFO, -1: logging.WARNING}[verbosity()]
    supervisor, summary = Supervisor(setup, dry_run=dry_run, once=once, poll=poll, drains=drain), None
    if once:
        from ckptd.cli.views.once import Summary

        summary = Summary(supervisor, may_fold=not as_json and verbosity() <= 0)
    logs.configure(as_json=as_json, level=logging.ERROR if summary and summary.is_folded else level)
    monitors = [*monitors_for(supervisor), *filter(None, [summary])]
    if sys.stdout.isatty() and os.environ.get("TERM") != "dumb" and not (once or plain or as_json):
        from ckptd.cli.live.monitor import LiveView

        # First, so that the terminal is back while slower monitors close.
        monitors.insert(0, LiveView())
    supervisor.events.listeners = monitors
    for warning in warnings:
        supervisor.events.emit("warning", "warning", reason=warning)
    status = supervisor.run(monitors)
    if summary:
        summary.finish(quiet=verbosity() < 0)
    sys.exit(status)
