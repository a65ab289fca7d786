"""Removals, for a person: the history, and the trash."""

import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from rich.console import RenderableType
from rich.text import Text

from ckptd.api.history import Removal, Removals
from ckptd.cli.views.screen import advice, prose, table, text, warning
from ckptd.cli.views.words import below, moment, span
from ckptd.model.text import counted, short, size_text


def _name(removal: Removal, shown: str) -> Text:
    return text(shown) + text(" (optimizer state)" * removal.slim, "dim")


def _time_left(removal: Removal) -> str:
    if removal.expires is None:
        return "until it is restored or deleted"
    left = removal.expires - time.time()
    return f"for {span(left)}" if left > 0 else "until the next pass"


def _fate(removal: Removal) -> Text:
    if removal.restorable:
        fate = text(f"in the trash {_time_left(removal)}", "green")
    elif removal.left_at is None:
        fate = text("missing from the trash", "red")
    elif removal.state == "restored":
        fate = text(f"restored {moment(removal.left_at)}", "cyan")
    else:
        fate = text("deleted for good", "red") + text(
            f" ({removal.left_because})" * bool(removal.left_because)
        )
    return fate + text(f"; archived at {short(removal.archived_to)}" if removal.archived_to else "")


def _how_to_restore(removals: Sequence[Removal], where: Path) -> Iterator[Text]:
    yield from (text(f"warning: {each.warning}", "yellow") for each in removals if each.warning)
    restorable = [each for each in removals if each.restorable]
    if not restorable:
        yield text("Nothing is left to restore.", "bold")
        return
    size = size_text(sum(each.size for each in restorable))
    yield text(f"{counted(len(restorable), 'removal')} can be undone ({size}).", "bold")
    yield advice("Restore one", "trash", "restore", restorable[-1].path)
    if len(restorable) > 1:
        yield advice("Restore all", "trash", "restore", where)


def history_view(history: Removals, where: Path) -> Iterator[RenderableType]:
    for run, removals in groupby(history.removals, lambda each: each.run):
        rows = table("removed", "checkpoint", "why", "now", wrap=("checkpoint", "why", "now"))
        for each in removals:
            why = text("; ".join(each.reasons))
            rows.add_row(text(moment(each.time), "dim"), _name(each, below(each.path, run)), why, _fate(each))
        yield from (text(short(run), "bold cyan"), rows, text(""))
    if history.removals:
        yield from _how_to_restore(history.removals, where)
    else:
        yield text(f"ckptd has removed nothing from {where}.")
    for run in history.rotated:
        others = "something other than ckptd has removed checkpoints, such as the trainer's own rotation"
        yield prose(text(f"In {short(run)}, {others}."))
    yield from map(warning, history.warnings)


def trash_view(removals: Sequence[Removal], where: Path) -> Iterator[RenderableType]:
    rows = table("checkpoint", "size", "removed", "stays", right=("size",), wrap=("checkpoint",))
    for each in removals:
        cells = size_text(each.size), moment(each.time), _time_left(each)
        rows.add_row(_name(each, short(each.path)), *map(text, cells))
    yield rows
    yield from _how_to_restore(removals, where)
