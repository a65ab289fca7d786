"""RETURNN's score file, `{1: EpochData(learningRate=0.001, error={'dev_score': 1.5}), ...}`.

It is Python source, of which only the epochs and the quoted names with their numbers are picked out.
"""

import re
from collections.abc import Iterator

from ckptd.logs.reader import DocumentReader, Head, decoded
from ckptd.logs.row import NUMBER, LogRow, row_of

_EPOCH = re.compile(r"(?<!\d)(\d{1,9}):\s{0,8}EpochData\(")
_SCORE = re.compile(
    rf"""['"]([^'"\n]{{1,200}})['"]:\s{{0,8}}(?:[\w.]{{1,20}}\(['"]?)?({NUMBER})['")]{{0,2}}\s*+[,}}]"""
)


def recognise(head: Head) -> DocumentReader | None:
    return ReturnnScores(head) if head.text.lstrip().startswith("{") and "EpochData(" in head.text else None


class ReturnnScores(DocumentReader):
    def parse(self, data: bytes) -> Iterator[LogRow]:
        _, *parts = _EPOCH.split(decoded(data))
        for epoch, body in zip(parts[::2], parts[1::2], strict=True):
            scores = [(name, value) for name, value in _SCORE.findall(body) if not name.startswith(":meta:")]
            if row := row_of([("epoch", epoch), *scores]):
                yield row
