"""The `log_history` of a Transformers `trainer_state.json`."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from ckptd.metrics.json_lines import row_of_object
from ckptd.metrics.row import Row

STATE_FILE = "trainer_state.json"


def history_rows(state: Mapping[str, object]) -> Iterator[Row]:
    """The first value of each metric at each step.

    A second one comes from an evaluation after training, which may have loaded the best model instead.
    """
    history = state.get("log_history")
    latest: dict[str, float | None] = {}
    for entry in history if isinstance(history, list) else ():
        if row := row_of_object(entry, None):
            values = {name: value for name, value in row.values.items() if latest.get(name) != row.step}
            latest.update(dict.fromkeys(values, row.step))
            if values:
                yield replace(row, values=values)
