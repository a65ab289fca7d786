"""Lines of `model-3.pt:0.1234567`: a checkpoint's name, or its number, and its one score."""

import re

from ckptd.metrics.reader import LineReader
from ckptd.metrics.row import NUMBER, Row

UNNAMED = "eval_metric"
NAMED_LINE = re.compile(rf"\s*+(?=[^\s:]*?\d)([^\s:]++)\s*+:\s*+({NUMBER})\s*+")


class NamedLines(LineReader):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def is_whole(self, line: str, previous: str) -> bool:
        """The writers of this format put no newline at the end."""
        return True

    def parse(self, line: str) -> Row | None:
        if not (found := NAMED_LINE.fullmatch(line)):
            return None
        label, values = found[1], {self._name: float(found[2])}
        return Row(values, step=float(label)) if label.isdecimal() else Row(values, label=label)
