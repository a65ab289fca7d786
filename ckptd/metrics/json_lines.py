"""One JSON object a line."""

import json
import re
from collections.abc import Iterator

from ckptd.metrics.names import role_of
from ckptd.metrics.reader import Ending, Head, LineReader
from ckptd.metrics.row import LogRow, row_of

OBJECT_LINE = re.compile(r'\s*+\{\s*+".*\},?\s*+')
_MAX_DEPTH = 4
# These keys only wrap the scores, and are no part of their names.
_WRAPPERS = {"metrics", "scores", "results", "logs", "values", "data", "stats"}


def recognise(head: Head) -> LineReader | None:
    found = head.suffix in (".jsonl", ".ndjson") or any(map(OBJECT_LINE.fullmatch, head.lines[:3]))
    return JsonLines(head) if found else None


class JsonLines(LineReader):
    def ending(self, line: str, previous: str) -> Ending:
        return "whole" if line.endswith("}") else "cut"

    def parse(self, line: str) -> LogRow | None:
        try:
            # Python's own parser is used, since trainers write NaN and Infinity, which strict ones refuse.
            return row_of_object(json.loads(line.rstrip(", \t")), self._step_column)
        except (ValueError, RecursionError):
            if line.startswith("{") and line.endswith("}"):
                self.problem = f"the line {line[:60]!r} is not JSON, and was skipped"
            return None


def row_of_object(value: object, step_column: str | None) -> LogRow | None:
    if not isinstance(value, dict):
        return None
    nested = dict in map(type, value.values())
    return row_of(_flattened(value, "", _MAX_DEPTH) if nested else value.items(), step_column)


def _flattened(table: dict[str, object], prefix: str, depth: int) -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        if not isinstance(value, dict):
            if not prefix or (
                role_of(key)[0] == "score" and not (isinstance(value, str) and value[:1].isalpha())
            ):
                yield prefix + key, value
        elif depth:
            yield from _flattened(value, prefix if key in _WRAPPERS else f"{prefix}{key}/", depth - 1)
