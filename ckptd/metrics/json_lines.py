"""One JSON object a line."""

import json
from collections.abc import Iterator

from ckptd.metrics.names import role_of
from ckptd.metrics.reader import LineReader
from ckptd.metrics.row import Row, row_of

_MAX_DEPTH = 4
# Keys that only wrap the scores, and are no part of their names.
_WRAPPERS = {"metrics", "scores", "results", "logs", "values", "data", "stats"}


class JsonLines(LineReader):
    def __init__(self, step_column: str | None = None) -> None:
        super().__init__()
        self._step_column = step_column

    def is_whole(self, line: str, previous: str) -> bool:
        return line.endswith("}")

    def parse(self, line: str) -> Row | None:
        try:
            # Python's own parser, since trainers write NaN and Infinity, which strict ones refuse.
            return row_of_object(json.loads(line.rstrip(", \t")), self._step_column)
        except (ValueError, RecursionError):
            if line.startswith("{") and line.endswith("}"):
                self.problem = f"the line {line[:60]!r} is not JSON, and was skipped"
            return None


def row_of_object(value: object, step_column: str | None) -> Row | None:
    if not isinstance(value, dict):
        return None
    nested = dict in map(type, value.values())
    return row_of(_flattened(value, "", _MAX_DEPTH) if nested else value.items(), step_column)


def _flattened(table: dict[str, object], prefix: str, depth: int) -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        if not isinstance(value, dict):
            if not prefix or role_of(key)[0] == "score":
                yield prefix + key, value
        elif depth:
            yield from _flattened(value, prefix if key in _WRAPPERS else f"{prefix}{key}/", depth - 1)
