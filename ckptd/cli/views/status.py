"""A status, for a person."""

import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path

from rich.console import RenderableType
from rich.text import Text

from ckptd.api.status import RunStatus, Status
from ckptd.cli.views.many import FEW, warnings_view
from ckptd.cli.views.mirror import lag_words
from ckptd.cli.views.plan import average_state, nothing_found
from ckptd.cli.views.screen import STATE_STYLES, facts, table, text, warning
from ckptd.cli.views.words import below, moment, run_name, span
from ckptd.model.text import counted, score_text, short, size_text

_ALL_COLUMNS_FROM = 110


def _daemon(run: RunStatus) -> Text:
    who = run.daemon and f"pid {run.daemon.pid} on {run.daemon.host}, started {moment(run.daemon.since)}"
    if run.watched:
        return text("watching", "green") + text(f" ({who})" if who else "")
    return text("none", "yellow") + text(f" (the last was {who})" if who else "")


def _in_full(run: RunStatus) -> Iterator[RenderableType]:
    about = ", ".join(filter(None, (run.trainer, "done" * run.done)))
    yield text(short(run.path), "bold cyan") + text(f"  {about}" if about else "")
    rows: list[tuple[str, str | Text]] = [("daemon", _daemon(run)), ("policy", run.policy)]
    if newest := run.newest:
        age = span(time.time() - newest.time)
        rows.append(("newest", f"{below(newest.path, run.path)}, step {newest.step}, saved {age} ago"))
    if best := run.best:
        score = f"{best.metric} {score_text(best.score)}"
        rows.append(("best", f"{below(best.path, run.path)}, {score} at step {best.step}"))
        rows += [("", text(best.gone.words(best.metric), "yellow"))] if best.gone else []
    rows += [("sweep", run.sweep)] if run.sweep else []
    going = f" ({run.to_remove} to be removed)" if run.to_remove else ""
    used = size_text(run.used_bytes - run.trash_bytes)
    rows.append(("disk", f"{used}, with {counted(run.checkpoints, 'checkpoint')}{going}"))
    if run.in_trash:
        rows.append(("trash", f"{size_text(run.trash_bytes)}, with {run.in_trash} that can be restored"))
    rows += (
        ("average", text(f"{below(each.output, run.path)}: ") + average_state(each)) for each in run.averages
    )
    if run.mirror:
        rows.append(("mirror", text(f"{run.mirror.url}: ") + lag_words(run.mirror)))
    rows += (("error", text(each, "red")) for each in run.errors)
    yield facts(*rows, *(("warning", text(each, "yellow")) for each in run.warnings))
    yield text("")


def _in_brief(runs: Sequence[RunStatus], roots: Sequence[Path]) -> Iterator[RenderableType]:
    numbers = ("step", "saved", "best", "at step", "kept", "disk")
    columns = ["run", "watched", "step", "saved", "metric", "best", "at step", "kept", "disk", "averages"]
    # On a narrow terminal the names of the runs need the room.
    is_narrow = sys.stdout.isatty() and shutil.get_terminal_size().columns < _ALL_COLUMNS_FROM
    shown = [not is_narrow or each not in ("at step", "kept", "averages") for each in columns]
    rows = table(*compress(columns, shown), right=numbers, wrap=("run", "metric"))
    for run in runs:
        cells = (
            run.newest.step if run.newest else "-",
            span(time.time() - run.newest.time) if run.newest else "-",
            *((run.best.metric, score_text(run.best.score), run.best.step) if run.best else "---"),
            run.checkpoints - run.to_remove,
            size_text(run.used_bytes),
        )
        states = dict.fromkeys(each.state for each in run.averages)
        row = (
            text(run_name(run.path, roots), "cyan"),
            text("yes", "green") if run.watched else text("no", "yellow"),
            *map(text, cells),
            Text(" ").join(text(state, STATE_STYLES[state]) for state in states),
        )
        rows.add_row(*compress(row, shown))
    yield rows
    for run in runs:
        if run.best and run.best.gone:
            yield text(f"{run_name(run.path, roots)}: {run.best.gone.words(run.best.metric)}", "yellow")
    for run in runs:
        if run.mirror and (run.mirror.waiting or run.mirror.lacking):
            yield text(
                f"{run_name(run.path, roots)}: its mirror{' is' if run.mirror.waiting else ''} "
            ) + lag_words(run.mirror)
    yield from (text(f"error: {each}", "red") for run in runs for each in run.errors)
    yield from warnings_view(((run.path, run.warnings) for run in runs), roots)
    yield text("")


def _totals(status: Status) -> Iterator[RenderableType]:
    if len(status.runs) > 1:
        owners = table("owner", "runs", "disk", "of it trash", right=("runs", "disk", "of it trash"))
        for one in status.owners:
            cells = one.owner, one.runs, size_text(one.used_bytes), size_text(one.trash_bytes)
            owners.add_row(*map(text, cells))
        yield from (owners, text(""))
    if status.budgets:
        budgets = table(
            "budget of",
            "used",
            "budget",
            "share",
            "above it",
            right=("used", "budget", "share"),
            wrap=("budget of",),
        )
        for each in status.budgets:
            share = each.used_bytes / each.budget_bytes
            budgets.add_row(
                text(f"{each.kind} {short(each.path)}", "cyan"),
                *map(text, map(size_text, (each.used_bytes, each.budget_bytes))),
                text(f"{share:.0%}", "red" if share > 1 else "green"),
                text("evict" if each.evict else "warn"),
            )
        yield from (budgets, text(""))


def status_view(
    status: Status, roots: Sequence[Path], in_full: bool, failed: bool
) -> Iterator[RenderableType]:
    runs = status.runs
    if in_full or len(runs) <= FEW:
        for run in runs:
            yield from _in_full(run)
    else:
        yield from _in_brief(runs, roots)
    yield from _totals(status)
    yield from map(warning, status.warnings)
    if not runs:
        yield from () if failed else nothing_found(roots)
    elif watched := sum(run.watched for run in runs):
        yield text(f"A daemon is watching {watched} of {counted(len(runs), 'run')}.", "bold")
    else:
        yield text("No daemon is watching.", "bold") + text(" `ckptd watch` starts one.")
