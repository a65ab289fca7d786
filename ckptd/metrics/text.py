"""Free text with no config: lines such as `Iteration: 200 loss: 0.123456 1.500sec`, and no others."""

import re

from ckptd.metrics import espnet
from ckptd.metrics.names import SPLIT, names_a_score, role_of
from ckptd.metrics.reader import Head, LineReader
from ckptd.metrics.row import NUMBER, LogRow, row_of

_COUNTER = re.compile(
    r"\b(epoch|global[_ ]step|step|iteration|iter)\b['\"]?[\s:=#\[]{0,8}(\d{1,15}(?:\.\d+)?)(?!\w|,\d{3})",
    re.I,
)
_PART = re.compile(
    rf"\b(?:({SPLIT})\b(?![/.@-])|(?<![/.@-])([A-Za-z][\w/.@-]{{0,60}}+)['\"]?(?:\s{{0,8}}[:=]\s{{0,8}}| )"
    rf"(?:tensor\(|')?({NUMBER})(?![\w/:]|[.,]\d))",
    re.I,
)
# What follows these words is about another step than the line's own, or is a setting.
_ASIDE = re.compile(r"\b(?:best|improved?|previous|resum\w+|load(?:ed|ing)|restor\w+|namespace)\b", re.I)
_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}[A-Za-z]")


class FreeText(LineReader):
    rounded = True

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        if head.suffix == ".json" and len(head.lines) > 1:
            self.problem = f"it starts with {head.lines[0][:30]!r}, which is not JSON"
        elif head.suffix in (".csv", ".tsv") and len(head.lines) > 1:
            self.problem = "no header in UTF-8 names its columns; add one, or a regex in [[watch.metrics]]"

    def parse(self, line: str) -> LogRow | None:
        if espnet.MARK in line:
            return espnet.epoch_results(line)
        lower = line.lower()
        if "epoch" not in lower and "step" not in lower and "iter" not in lower:
            return None
        line = _ASIDE.split(_COLOUR.sub("", line), maxsplit=1)[0]
        # A progress bar shows the last scores that it was given, which are those of the epoch before.
        if "%|" in line or not (counters := _COUNTER.findall(line)):
            return None
        cells: dict[str, str | None] = {name.lower(): value for name, value in reversed(counters)}
        split = ""
        for heading, name, value in _PART.findall(line):
            split = heading.lower() or split
            if name and names_a_score(name) and role_of(name)[0] == "score":
                own_split = re.match(rf"(?i)({SPLIT})[_/.-]", name)
                full = f"{split}_{name.lower()}" if split and not own_split else name
                cells[full] = None if full in cells else value
        return row_of(cells.items(), self._step_column)
