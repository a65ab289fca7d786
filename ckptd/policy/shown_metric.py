"""The metric that a run is shown by, where its policy ranks by none."""

import re
from collections.abc import Iterable
from contextlib import suppress

from ckptd.model.errors import UsageError
from ckptd.model.metric import Metric

_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|eval|dev)(?![a-z])", re.IGNORECASE)


def is_held_out(name: str) -> bool:
    return bool(_HELD_OUT.search(name))


def likely_metric(names: Iterable[str]) -> Metric | None:
    """One whose direction is known: from validation before training, and a loss before the rest."""
    order = sorted(set(names), key=lambda name: (not is_held_out(name), "loss" not in name, len(name), name))
    for name in order:
        with suppress(UsageError):
            return Metric.parse(name)
    return None
