"""One bare number a line. A row's place is all that says what it belongs to."""

import re

from ckptd.metrics.reader import Head, LineReader
from ckptd.metrics.row import NUMBER, LogRow

_LINE = re.compile(rf'[\s"]*+({NUMBER})[\s"]*+')


def bare_number(line: str) -> float | None:
    found = _LINE.fullmatch(line.replace(",", "."))
    return float(found[1]) if found else None


def recognise(head: Head) -> LineReader | None:
    lines = head.lines[:20]
    titles = next((index for index, line in enumerate(lines) if bare_number(line) is not None), None)
    if titles is None or titles > 3 or any(bare_number(line) is None for line in lines[titles:-1]):
        return None
    # In a CSV file, `1,5` is two columns.
    if head.suffix == ".csv" and "," in lines[titles] and '"' not in lines[titles]:
        return None
    return BareNumbers(head, lines[titles - 1].strip('# "') if titles else "")


class BareNumbers(LineReader):
    def __init__(self, head: Head, title: str) -> None:
        super().__init__(head)
        if not head.name and re.fullmatch(r"[\w/.@-]+", title):
            self._name = title
        self._started = False

    def parse(self, line: str) -> LogRow | None:
        value = bare_number(line)
        if value is None and self._started and line.strip() and line.strip() != self._name:
            self.problem = f"{line[:60]!r} is not a number, so the lines below it have no known place"
        if value is None or self.problem:
            return None
        self._started = True
        return LogRow({self._name: value})
