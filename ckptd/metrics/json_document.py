"""One JSON value: an array of rows as Chainer writes it, a `trainer_state.json`, or lists by name."""

import json
import re
from collections.abc import Iterator

from ckptd.metrics.json_lines import row_of_object
from ckptd.metrics.reader import DocumentReader, decoded
from ckptd.metrics.row import Row
from ckptd.metrics.trainer_state import history_rows

_BETWEEN = re.compile(r"[\s,]*")
_MAX_COLUMNS = 1000


class JsonDocument(DocumentReader):
    def __init__(self, name: str, step_column: str | None = None) -> None:
        super().__init__()
        self._name, self._step_column = name, step_column

    def parse(self, data: bytes) -> Iterator[Row]:
        text = decoded(data).lstrip()
        try:
            if text.startswith("["):
                yield from self._rows(_elements(text))
            elif isinstance(table := json.loads(text), dict):
                if "log_history" in table:
                    yield from history_rows(table)
                else:
                    yield from self._rows(_records(table))
        except (ValueError, RecursionError) as error:
            self.problem = f"it is not whole JSON ({error})"

    def _rows(self, elements: Iterator[object]) -> Iterator[Row]:
        for element in elements:
            record = element if isinstance(element, dict) else {self._name: element}
            if row := row_of_object(record, self._step_column):
                yield row


def _elements(text: str) -> Iterator[object]:
    """One at a time, so that an array that is being written yields the rows that are whole."""
    decoder, position = json.JSONDecoder(), 1
    while (gap := _BETWEEN.match(text, position)) and not text.startswith("]", gap.end()):
        element, position = decoder.raw_decode(text, gap.end())
        if not isinstance(element, dict) and text[position : position + 1] not in set(",] \t\r\n"):
            raise ValueError("it ends inside a number")
        yield element


def _records(table: dict[str, object]) -> Iterator[object]:
    """Rows from `{"history": [{...}]}`, from `{"3": {...}}`, or from `{"val_loss": [...]}`."""
    lists = {name: value for name, value in table.items() if isinstance(value, list) and value}
    if tables := [value for value in lists.values() if isinstance(value[0], dict)]:
        yield from tables[0] if len(tables) == 1 else ()
    elif lists and len(lists) <= _MAX_COLUMNS:
        # A shorter list, such as a score of every fifth epoch, does not line up with the others.
        if len({len(value) for value in lists.values()}) == 1:
            yield from (dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True))
        else:
            yield from ({name: cell} for name, cells in lists.items() for cell in cells)
    else:
        yield from ({"checkpoint": key, **row} for key, row in table.items() if isinstance(row, dict))
