"""One row of a log, and how named cells become one."""

import math
import re
from collections.abc import Iterable

from msgspec import Struct

from ckptd.metrics.names import role_of

NUMBER = r"[-+]?(?:(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf(?:inity)?)\b)"
_WORD = re.compile(r"[A-Za-z][\w-]{0,30}")


class LogRow(Struct, frozen=True, gc=False):
    values: dict[str, float]
    step: float | None = None
    epoch: float | None = None
    # The checkpoint that the row names, if it does.
    label: str = ""
    # When it was written, if the format records that.
    time: float = 0.0


def number(cell: object) -> float | None:
    """The number in a cell, be it text or a JSON value."""
    if isinstance(cell, bool) or not isinstance(cell, int | float | str):
        return None
    try:
        return float(cell)
    except (ValueError, OverflowError):
        return None


def row_of(cells: Iterable[tuple[str, object]], step_column: str | None = None) -> LogRow | None:
    """Sort cells into counters and scores. A `step_column` is then the only counter."""
    values: dict[str, float] = {}
    counters: dict[str, tuple[int, float]] = {}
    label = split = ""
    chosen = step_column and step_column.casefold()
    for name, cell in cells:
        role, rank = role_of(name)
        if chosen:
            if name.casefold() == chosen:
                role = "step"
            elif role in ("step", "epoch"):
                continue
        value = cell if type(cell) is float else number(cell)
        if value is None:
            if role == "split" and isinstance(cell, str) and _WORD.fullmatch(cell):
                split = cell
            elif (role == "label" or (chosen and role == "step")) and isinstance(cell, str):
                label = cell
        elif role == "score":
            values[name] = value
        elif role in ("step", "epoch", "label") and math.isfinite(value):
            if role == "label":
                role, rank = "step", 99
            if role not in counters or rank < counters[role][0]:
                counters[role] = rank, value
    if not values or (chosen and not counters and not label):
        return None
    if split:
        values = {name if name.startswith(split) else f"{split}_{name}": values[name] for name in values}
    step, epoch = counters.get("step"), counters.get("epoch")
    return LogRow(values, step[1] if step else None, epoch[1] if epoch else None, label)
