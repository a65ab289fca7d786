"""Turns named columns of cells into batches, each of which holds what `row_of` would make of its rows."""

import math
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from ckptd.logs.batch import RARE, Column, RowBatch, batch_like, column_of, grouped, picked
from ckptd.logs.names import role_of
from ckptd.logs.row import CLOCKS, LogRow, is_wall_time, number

# A cell is a text, a number, or None. An empty text and None both mean that the row has no such cell.
Columns = Mapping[str, Sequence[Any]]


class _IrregularError(Exception):
    """These rows must be read one by one."""


def batches_of(
    columns: Columns, places: Sequence[int], step_column: str | None, row_at: Callable[[int], LogRow | None]
) -> list[RowBatch] | None:
    """`row_at` reads the row at one of `places`. Returns None if the rows must be read one by one."""
    chosen = step_column and step_column.casefold()
    roles = {name: "step" if name.casefold() == chosen else role_of(name)[0] for name in columns}
    telling = {
        name: cells
        for name, cells in columns.items()
        if name in CLOCKS or roles[name] not in ("other", "clock")
    }
    try:
        return _batches(telling, places, roles, row_at)
    except _IrregularError:
        return None


def _batches(
    columns: Columns, places: Sequence[int], roles: Mapping[str, str], row_at: Callable[[int], LogRow | None]
) -> list[RowBatch]:
    """Divides the rows until, in each column, they all have a number or all have the same text."""
    numbers: dict[str, Column] = {}
    marks = _gaps(columns)
    for name, cells in () if marks else columns.items():
        if roles[name] in ("group", "split"):
            marks.append(cells)
        elif (floats := _floats(cells)) is not None:
            numbers[name] = floats
        elif cells.count(cells[0]) < len(cells):
            marks.append([_mark(cell, is_clock=roles[name] == "clock") for cell in cells])
    marks = [each for each in marks if each.count(each[0]) < len(each)]
    if not marks:
        last = row_at(places[-1])
        return [_batch(last, places, numbers, roles)] if last else []
    if not (parts := grouped(marks[0] if len(marks) == 1 else list(zip(*marks, strict=True)))):
        raise _IrregularError
    batches = []
    for part in parts:
        cut = {name: picked(cells, part) for name, cells in columns.items()}
        batches += _batches(cut, picked(places, part), roles, row_at)
    return batches


def _gaps(columns: Columns) -> list[Sequence[Hashable]]:
    """Which cells are filled, in each column of texts in which only some are."""
    gaps: list[Sequence[Hashable]] = []
    for cells in columns.values():
        if type(cells[0]) is str and not all(cells) and any(cells) and "" in cells:
            gaps.append(filled := bytes(map(bool, cells)))
            # A few validations among many steps are told apart by any one column.
            if len(gaps) == 1 and min(filled.count(0), filled.count(1)) <= RARE * len(cells):
                break
    return gaps


def _floats(cells: Sequence[Any]) -> "Column | None":
    try:
        return column_of(cells) if type(cells[0]) is str else array("d", cells)
    except (ValueError, TypeError, OverflowError):
        return None


def _mark(cell: object, *, is_clock: bool) -> Hashable:
    """What the rows of one batch have in common. A time of day is no number, and tells nothing."""
    if number(cell) is not None:
        return type(cell) is str
    return None if is_clock and isinstance(cell, str) and ":" in cell else (cell,)


def _batch(
    last: LogRow, places: Sequence[int], numbers: dict[str, Column], roles: Mapping[str, str]
) -> RowBatch:
    scores = [column for name, column in numbers.items() if roles[name] == "score"]
    if (batch := batch_like(last, places, numbers, scores)) is None:
        raise _IrregularError
    for name, column in numbers.items():
        if roles[name] == "clock":
            if len(kinds := set(map(is_wall_time, column))) > 1:
                raise _IrregularError
            batch.times = column if True in kinds else batch.times
        elif roles[name] != "score" and not math.isfinite(sum(column)):
            raise _IrregularError
    if batch.times[-1] != last.time:
        raise _IrregularError
    return batch
