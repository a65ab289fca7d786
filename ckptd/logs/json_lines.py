"""One JSON object a line."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import msgspec

from ckptd.logs.batch import RowBatch, grouped, picked
from ckptd.logs.columns import batches_of
from ckptd.logs.names import role_of
from ckptd.logs.reader import Ending, Head, LineReader
from ckptd.logs.row import LogRow, row_of

OBJECT_LINE = re.compile(r'\s*+\{\s*+".*\},?\s*+')
_MAX_DEPTH = 4
_decode_strictly = msgspec.json.Decoder().decode
# These keys only wrap the scores, and are no part of their names.
_WRAPPERS = {"metrics", "scores", "results", "logs", "values", "data", "stats"}


def recognise(head: Head) -> LineReader | None:
    """A lone object above lines of text is only the settings."""
    has_more = len(head.lines) <= 3 or any(map(OBJECT_LINE.fullmatch, head.lines[3:]))
    found = head.suffix in (".jsonl", ".ndjson") or (
        has_more and any(map(OBJECT_LINE.fullmatch, head.lines[:3]))
    )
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

    def offer(self, lines: Sequence[str], numbers: Sequence[int]) -> int | None:
        objects = _objects(lines)
        is_taken = objects and self._give(self._batches(objects, range(len(lines))), lines, numbers)
        return len(lines) if is_taken else 0

    def _batches(self, objects: Sequence[dict[str, Any]], places: Sequence[int]) -> list[RowBatch] | None:
        batches = []
        if not (parts := grouped(list(map(tuple, objects)))):
            return None
        for part in parts:
            found = self._batches_with_same_keys(picked(objects, part), picked(places, part))
            if found is None:
                return None
            batches += found
        return batches

    def _batches_with_same_keys(
        self, objects: Sequence[dict[str, Any]], places: Sequence[int]
    ) -> list[RowBatch] | None:
        columns: dict[str, Sequence[object]] = {}
        for name in objects[0]:
            cells = list(map(itemgetter(name), objects))
            kinds = set(map(type, cells))
            if dict in kinds:
                pairs = [list(_flattened(each, "", _MAX_DEPTH)) for each in objects]
                flat = list(map(dict, pairs))
                return self._batches(flat, places) if list(map(len, flat)) == list(map(len, pairs)) else None
            # These count as no cell at all.
            is_plain = kinds.isdisjoint((bool, list))
            columns[name] = (
                cells if is_plain else [None if type(cell) in (bool, list) else cell for cell in cells]
            )
        return batches_of(
            columns,
            places,
            self._step_column,
            lambda place: row_of_object(objects[bisect_left(places, place)], self._step_column),
        )


def _objects(lines: Sequence[str]) -> list[dict[str, Any]]:
    """Empty unless each line is an object."""
    try:
        try:
            values = list(map(_decode_strictly, lines))
        except msgspec.DecodeError:
            values = [json.loads(line.rstrip(", \t")) for line in lines]
    except (ValueError, RecursionError):
        return []
    return values if set(map(type, values)) == {dict} else []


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
