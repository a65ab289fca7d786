"""One bare number a line. A row's place is all that says what it belongs to."""

import re

from ckptd.metrics.reader import LineReader
from ckptd.metrics.row import NUMBER, Row

_LINE = re.compile(rf'[\s"]*+({NUMBER})[\s"]*+')


def bare_number(line: str) -> float | None:
    found = _LINE.fullmatch(line.replace(",", "."))
    return float(found[1]) if found else None


class Numbers(LineReader):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self._started = False

    def parse(self, line: str) -> Row | None:
        value = bare_number(line)
        if value is None and self._started and line.strip() and line.strip() != self._name:
            self.problem = f"{line[:60]!r} is not a number, so the lines below it have no known place"
        if value is None or self.problem:
            return None
        self._started = True
        return Row({self._name: value})
