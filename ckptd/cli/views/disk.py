"""Where the room went, for a person."""

import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

from rich.cells import cell_len
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from ckptd.api.disk.du import DiskUse, RunUse
from ckptd.cli.views.many import once_each
from ckptd.cli.views.plan import nothing_found
from ckptd.cli.views.screen import advice, prose, table, text, warning
from ckptd.cli.views.words import command, run_name, span, tail
from ckptd.model.text import counted, short, size_text

# The parts of a bar can be told apart without their colours too.
_PARTS = {
    "weights": ("█", "blue"),
    "optimizer": ("▓", "magenta"),
    "averages": ("▒", "green"),
    "trash": ("░", "red"),
    "other": ("·", ""),
}
_ITEMS_SHOWN = 3
_LONGEST_METRIC = 12
# The columns beside the name and the bar take this many characters, without and with "frees".
_REST, _FREES = 42, 11
_BAR, _WIDEST_BAR = 12, 40


def _parts_of(run: RunUse) -> list[int]:
    return [run.weights_bytes, run.optimizer_bytes, run.averages_bytes, run.trash_bytes, run.other_bytes]


def _bar(run: RunUse, cells_a_byte: float) -> Text:
    bar = Text()
    for end, (cell, style) in zip(accumulate(_parts_of(run)), _PARTS.values(), strict=True):
        bar.append(cell * (round(end * cells_a_byte) - len(bar)), style)
    return bar


def _legend(runs: Sequence[RunUse]) -> Text:
    totals = map(sum, zip(*map(_parts_of, runs), strict=True))
    return Text("  ").join(
        text(cell, style) + text(f" {name} {size_text(total)}")
        for (name, (cell, style)), total in zip(_PARTS.items(), totals, strict=True)
        if total
    )


def _runs(runs: Sequence[RunUse], roots: Sequence[Path], shows_freed: bool) -> Table:
    names = [run_name(run.path, roots) for run in runs]
    longest, bar = max(map(cell_len, names)), _WIDEST_BAR
    if sys.stdout.isatty():
        room = shutil.get_terminal_size().columns - _REST - _FREES * shows_freed
        bar = max(_BAR, min(_WIDEST_BAR, room - longest))
        longest = max(_BAR, room - bar)
    headers = ("run", "size", "", "age", "best", *["frees"] * shows_freed)
    rows = table(*headers, right=("size", "age", "frees"))
    for run, name in zip(runs, names, strict=True):
        age = span(time.time() - run.saved_at) if run.saved_at else "-"
        best = f"{tail(run.metric, _LONGEST_METRIC)} {run.best_score:.4g}" if run.metric else "-"
        rows.add_row(
            text(tail(name, longest), "cyan"),
            text(size_text(run.total_bytes)),
            _bar(run, bar / max(1, runs[0].total_bytes)),
            *map(text, (age, best, *[size_text(run.freed_bytes)] * shows_freed)),
        )
    return rows


def _items(use: DiskUse, unfold: bool) -> Iterator[Table]:
    kinds = {"torn save": use.torn, "run is gone": use.homes_without_run, "in no run": use.large_files}
    rows = Table.grid(padding=(0, 2, 0, 0))
    rows.add_column(style="yellow", no_wrap=True)
    rows.add_column(justify="right", no_wrap=True)
    rows.add_column(overflow="fold")
    for label, items in kinds.items():
        shown = items if unfold or len(items) <= _ITEMS_SHOWN else items[: _ITEMS_SHOWN - 1]
        for each in shown:
            rows.add_row(*map(text, (label, size_text(each.total_bytes), short(each.path))))
        if rest := items[len(shown) :]:
            size = size_text(sum(each.total_bytes for each in rest))
            rows.add_row(text(label), text(size), text(f"{len(rest)} more (-v shows them)", "italic"))
    yield from [rows] * bool(rows.row_count)


def _advice(use: DiskUse, prune: Sequence[str | Path]) -> Iterator[RenderableType]:
    offers = [each for each in use.policies if each.freed_bytes]
    for each in offers:
        yield text(f"Keeping {each.keeps} frees ") + text(size_text(each.freed_bytes), "bold") + text(":")
        yield text(f"  {command(*prune, *each.flags, '--now')}", "bold")
    if offers:
        yield text("Each asks first. Without --now, what goes waits in the trash.")
    elif use.policies:
        yield text("None of the usual policies would free anything.")
    elif use.freed_bytes:
        about = "" if use.freed_is_exact else "about "
        yield advice(f"To free {about}{size_text(use.freed_bytes)}", *prune, "--now")
    elif use.runs:
        yield text("These rules would free nothing.")


def du_view(
    use: DiskUse, roots: Sequence[Path], prune: Sequence[str | Path], most: int | None, unfold: bool
) -> Iterator[RenderableType]:
    """`prune` is the command that takes the same paths and flags."""
    outside = f", of which {size_text(use.outside_bytes)} are in no run" * bool(use.outside_bytes)
    yield text(size_text(use.total_bytes), "bold") + text(f" with {counted(len(use.runs), 'run')}{outside}")
    if use.runs:
        yield prose(_legend(use.runs))
        yield _runs(shown := use.runs[:most], roots, not use.policies)
        if rest := use.runs[len(shown) :]:
            size = size_text(sum(run.total_bytes for run in rest))
            yield text(f"and {counted(len(rest), 'smaller run')} with {size} (-n shows more)", "italic")
    elif use.is_complete:
        yield from nothing_found(roots)
    yield from _items(use, unfold)
    yield from map(warning, once_each((("", each) for each in use.warnings), unfold))
    if in_trash := sum(run.trash_bytes for run in use.runs):
        yield advice(f"To free the {size_text(in_trash)} in the trash", "trash", "empty", *roots)
    yield from _advice(use, prune)
