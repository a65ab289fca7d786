"""The line with which ESPnet2 ends an epoch: `3epoch results: [train] loss=1.2, [valid] loss=1.4`."""

import re

from ckptd.logs.row import NUMBER, LogRow, row_of

MARK = "epoch results: ["
_EPOCH = re.compile(r"(?<!\d)(\d{1,9})epoch results: ")
# A duration such as `time=1 hour, 19 minutes and 54 seconds` has no comma right after its number.
_PART = re.compile(rf"\[(\w++)\]|(?<= )([^\s=]++)=({NUMBER})(?=,|\s*$)")


def epoch_results(line: str) -> LogRow | None:
    """Scores are named as ESPnet2 names them in its files: `valid.acc`."""
    if not (start := _EPOCH.search(line)):
        return None
    cells: list[tuple[str, object]] = [("epoch", start[1])]
    phase = ""
    for heading, name, value in _PART.findall(line, start.end()):
        phase = heading or phase
        if name and name != "total_count":
            cells.append((f"{phase}.{name}", value))
    return row_of(cells)
