"""Lines of `model-3.pt:0.1234567`: a checkpoint's name, or its number, and its one score."""

import re

from ckptd.metrics.reader import Head, LineReader
from ckptd.metrics.row import NUMBER, LogRow
from ckptd.model.metric import UNNAMED

_LINE = re.compile(rf"\s*+(?=[^\s:]*?\d)([^\s:]++)\s*+:\s*+({NUMBER})\s*+")


def recognise(head: Head) -> LineReader | None:
    named = [bool(_LINE.fullmatch(line)) for line in head.lines[:20]]
    return NamedLines(head) if named and 2 * sum(named) >= len(named) else None


class NamedLines(LineReader):
    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self._name = head.name or UNNAMED

    def is_whole(self, line: str, previous: str) -> bool:
        """The writers of this format put no newline at the end."""
        return True

    def parse(self, line: str) -> LogRow | None:
        if not (found := _LINE.fullmatch(line)):
            return None
        label, values = found[1], {self._name: float(found[2])}
        return LogRow(values, step=float(label)) if label.isdecimal() else LogRow(values, label=label)
