"""One JSON value: an array of rows as Chainer writes it, a `trainer_state.json`, or lists by name."""

import json
import re
from collections.abc import Iterator

from msgspec.structs import replace

from ckptd.logs.json_lines import OBJECT_LINE, row_of_object
from ckptd.logs.reader import DocumentReader, Head, decoded
from ckptd.logs.row import LogRow
from ckptd.model.vocabulary import phase_of, words_of

_BETWEEN = re.compile(r"[\s,]*")
# A text may begin with `[1, 200] loss`.
_ARRAY = re.compile(r"\s*+\[\s*+(?:\{|\]|(?:[-+.\deE]++|NaN)\s*+,(?![\d ]++\] *+\S))")
_HISTORY = re.compile(r'":\s*\[|^\s*\{\s*"[^"]*\d[^"]*":\s*\{')
_MAX_COLUMNS = 1000


def recognise(head: Head) -> DocumentReader | None:
    """An array, an object over several lines, or a single line that holds the whole history."""
    if not re.match(r'\s*+\{\s*+"', head.text):
        found = bool(_ARRAY.match(head.text))
    elif len(head.lines) == 1:
        found = bool(_HISTORY.search(head.text[:4096]))
    else:
        # A text may begin with its settings, printed as JSON.
        goes_on = head.suffix != ".json" and "}" in head.lines[:-1]
        found = not (goes_on or any(map(OBJECT_LINE.fullmatch, head.lines[:2])))
    return JsonDocument(head) if found else None


class JsonDocument(DocumentReader):
    def parse(self, data: bytes) -> Iterator[LogRow]:
        text = decoded(data).lstrip()
        try:
            if text.startswith("["):
                yield from self._rows(_elements(text))
            elif isinstance(table := json.loads(text), dict):
                if "log_history" in table:
                    yield from _history_rows(table["log_history"])
                else:
                    yield from self._rows(_records(table))
        except (ValueError, RecursionError) as error:
            self.problem = f"it is not whole JSON ({error})"

    def _rows(self, elements: Iterator[object]) -> Iterator[LogRow]:
        for element in elements:
            record = element if isinstance(element, dict) else {self._name: element}
            if row := row_of_object(record, self._step_column):
                yield row


def _history_rows(history: object) -> Iterator[LogRow]:
    """The first value of each metric at each step of Transformers' `log_history`.

    A second one comes from an evaluation after training, which may have loaded the best model instead.
    """
    latest: dict[str, float | None] = {}
    for entry in history if isinstance(history, list) else ():
        if row := row_of_object(entry, None):
            values = {name: value for name, value in row.values.items() if latest.get(name) != row.step}
            latest.update(dict.fromkeys(values, row.step))
            if values:
                yield replace(row, values=values)


def _elements(text: str) -> Iterator[object]:
    """One at a time, so that an array that is being written yields the rows that are whole."""
    decoder, position = json.JSONDecoder(), 1
    while (gap := _BETWEEN.match(text, position)) and not text.startswith("]", gap.end()):
        element, position = decoder.raw_decode(text, gap.end())
        if not isinstance(element, dict) and text[position : position + 1] not in set(",] \t\r\n"):
            raise ValueError("it ends inside a number")
        yield element


def _records(table: dict[str, object]) -> Iterator[object]:
    """From `{"history": [{...}]}`, `{"val": [{...}], ...}`, `{"3": {...}}` or `{"val_loss": [...]}`."""
    lists = {name: value for name, value in table.items() if isinstance(value, list) and value}
    tables = {name: value for name, value in lists.items() if isinstance(value[0], dict)}
    if phases := {name: word for name in tables for word in words_of(name) if phase_of(word)}:
        for name, word in phases.items():
            yield from ({"phase": word, **row} for row in tables[name] if isinstance(row, dict))
    elif tables:
        yield from next(iter(tables.values())) if len(tables) == 1 else ()
    elif lists and len(lists) <= _MAX_COLUMNS:
        # A shorter list, such as a score of every fifth epoch, does not line up with the others.
        if len({len(value) for value in lists.values()}) == 1:
            yield from (dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True))
        else:
            yield from ({name: cell} for name, cells in lists.items() for cell in cells)
    else:
        yield from ({"checkpoint": key, **row} for key, row in table.items() if isinstance(row, dict))
