"""CSV, TSV and their kin, as trainers write them and as spreadsheets save them again."""

import csv
import re
from collections.abc import Sequence
from itertools import pairwise

from ckptd.metrics.names import role_of
from ckptd.metrics.reader import Head, LineReader
from ckptd.metrics.row import LogRow, number, row_of

_DELIMITERS = ",;\t| "
_HEADER_WITHIN_LINES = 30
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:([,.' \xa0\u202f\u2019])\d{3})(?:\1\d{3})*")
_SPACES = str.maketrans({"\N{MINUS SIGN}": "-"} | dict.fromkeys("' \xa0\u202f\u2019%"))
_DECIMAL_COMMA = re.compile(r"[-+]?(?:0,\d+|\d+,(?:\d{1,2}|\d{4,}))(?:[eE][-+]?\d+)?%?")


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.split()
    if '"' not in line:
        return [cell.strip() for cell in line.split(delimiter)]
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []


def _is_numeric(cell: str) -> bool:
    return number(cell.translate(_SPACES).replace(",", "")) is not None


def _is_header(cells: Sequence[str]) -> bool:
    return sum(map(bool, cells)) > 1 and not any(map(_is_numeric, cells))


def _has_counter(cells: Sequence[str]) -> bool:
    return any(role_of(cell)[0] in ("step", "epoch") for cell in cells)


def recognise(head: Head) -> LineReader | None:
    """Unless the extension makes one expect a table, the header must name a counter."""
    step_column, expected = head.step, head.suffix in (".csv", ".tsv")
    filled = [line for line in head.lines if line.strip(' ,;\t"|-')]
    for index, line in enumerate(filled[:_HEADER_WITHIN_LINES]):
        for delimiter in sorted(_DELIMITERS, key=lambda each: (each == " ", -line.count(each))):
            header = _cells(line, delimiter)
            counted = _has_counter(header) or step_column in header
            if not _is_header(header) or not (counted or (expected and delimiter != " ")):
                continue
            body = [_cells(each, delimiter) for each in filled[index + 1 : index + 200]]
            first = next((cells for cells in body[:3] if not _is_header(cells)), [])
            numeric = sum(map(_is_numeric, first))
            fits = len(first) == len(header) or (expected and delimiter != " " and len(first) > 1)
            if numeric and fits and (expected or 2 * numeric > sum(map(bool, first))):
                commas = any(_DECIMAL_COMMA.fullmatch(cell) for cells in body for cell in cells)
                if not counted and any(_has_counter(cells) for cells in body[:3]):
                    continue
                return DelimitedTable(head, delimiter, header, decimal_comma=commas)
    return None


class DelimitedTable(LineReader):
    def __init__(self, head: Head, delimiter: str, header: list[str], *, decimal_comma: bool) -> None:
        super().__init__(head)
        self._delimiter, self._first_header, self._decimal_comma = delimiter, header, decimal_comma
        self._header: list[str] = []
        self._twice: set[str] = set()
        self._steps: set[str] = set()

    def is_whole(self, line: str, previous: str) -> bool:
        cells, above = _cells(line, self._delimiter), _cells(previous, self._delimiter)
        if len(cells) < max(len(above), 1) or line.count('"') % 2:
            return False
        return line.endswith('"') or not cells[-1] or super().is_whole(cells[-1], above[-1] if above else "")

    def parse(self, line: str) -> LogRow | None:
        cells = _cells(line, self._delimiter)
        if not self._header:
            if cells == self._first_header:
                self._start(cells)
            return None
        # A resumed trainer writes the header again, perhaps with other columns.
        if not line[0].isdigit() and _has_counter(cells) and _is_header(cells):
            self._start(cells)
            return None
        if line.startswith("#"):
            return None
        if any(cells[len(self._header) :]) or (self._delimiter == " " and len(cells) != len(self._header)):
            self.problem = f"the line {line[:60]!r} does not fit the header's {len(self._header)} columns"
            return None
        named = zip(self._header, cells, strict=False)
        return row_of(
            [(name, self._value(name, cell)) for name, cell in named if cell and name not in self._twice],
            self._step_column,
        )

    def _start(self, header: list[str]) -> None:
        self._header = [name.lstrip("# ") for name in header]
        self._steps = {
            name for name in self._header if role_of(name)[0] == "step" or name == self._step_column
        }
        ordered = sorted(name for name in self._header if name and role_of(name)[0] == "score")
        self._twice = {name for name, following in pairwise(ordered) if name == following}
        if self._twice:
            self.problem = f"two columns are named {min(self._twice)!r}; rename one"

    def _value(self, name: str, cell: str) -> float | str:
        grouping = _GROUPED.fullmatch(cell) if len(cell) > 4 and cell[-4] in ",." else None
        if grouping:
            if (grouping[1] == ",") != self._decimal_comma and name in self._steps:
                return float(cell.replace(grouping[1], ""))
            if grouping[1] == "," and not self._decimal_comma and self._delimiter != ";":
                self.problem = (
                    f"{cell!r} under {name!r} may hold a decimal or a thousands comma; write a point"
                )
                return ""
        try:
            return float(cell)
        except ValueError:
            pass
        plain = cell.translate(_SPACES)
        if plain.rfind(",") > plain.rfind("."):
            plain = plain.replace(".", "").replace(",", ".")
        value = number(plain.replace(",", "").removeprefix("tensor(").removesuffix(")"))
        return cell if value is None else value
