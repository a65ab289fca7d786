"""The metric that `auto` stands for."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from ckptd.model.errors import UsageError
from ckptd.model.metric import Metric, meaning_of
from ckptd.scores.clues import Clues


def evident_metrics(clues: Mapping[str, Clues], names: Iterable[str]) -> list[Metric]:
    """The one that the trainer monitors, or else each validation metric whose direction is known."""
    monitors = [each for each in clues.values() if each.monitor][-1:]
    if monitors and monitors[0].monitor in monitors[0].maximized:
        return [Metric(monitors[0].monitor, True)]
    held_out = sorted(each for each in names if meaning_of(each)[0] == "val")
    found = {}
    for name in [each.monitor for each in monitors] or held_out:
        with suppress(UsageError):
            found[meaning_of(name)] = Metric.parse(name)
    return list(found.values())
