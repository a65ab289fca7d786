"""One bare number a line. A row's place is all that says what it belongs to."""

import re

from ckptd.logs.decimals import decimal_mark
from ckptd.logs.reader import Head, LineReader
from ckptd.logs.row import LogRow, bare_row


def recognise(head: Head) -> LineReader | None:
    lines = head.lines[:20]
    # A space may separate thousands, but it far more often separates two columns.
    if any(re.fullmatch(r"[\d.,\s]*\d\s+\d[\d.,\s]*", line) for line in lines[:2]):
        return None
    titles = next((index for index, line in enumerate(lines) if bare_row("", line, "")), None)
    if titles is None or titles > 3 or any(not bare_row("", line, "") for line in lines[titles:-1]):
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
        self._mark = decimal_mark(head.lines)
        self._started = self._stopped = False

    def parse(self, line: str) -> LogRow | None:
        row = None if self._stopped else bare_row(self._name, line, self._mark)
        if row:
            self._started = True
        elif self._started and not self._stopped and line.strip() not in ("", self._name):
            self.problem = f"{line[:60]!r} is not a number, so the lines below it have no known place"
            self._stopped = True
        return row
