"""Gives a save a likely time where the clock that dated it was wrong."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ckptd.discovery.series.assembly import Save
from ckptd.model.run import State
from ckptd.model.sighting import Arrival
from ckptd.system.disk import GONE

# Clocks that are kept in step still differ by this many seconds.
_TOLERANCE = 5.0


def is_ahead(when: float) -> bool:
    return when > time.time() + _TOLERANCE


def likely_time(when: float, path: Path) -> float:
    """A time in the future gives way to the file's change time, which no program can set.

    If that is ahead too, then the file system's own clock is, and its times still agree with each other.
    """
    changed = _changed_at(path) if is_ahead(when) else when
    return changed if when > changed + _TOLERANCE else when


def _changed_at(path: Path) -> float:
    try:
        return os.lstat(path).st_ctime
    except GONE:
        return time.time()


def corrected_times(
    new: Sequence[Save], times: Mapping[str, float], seen: Sequence[Arrival], locate: Callable[[str], Path]
) -> dict[str, float]:
    """The times to change among a series' new saves, which come in step order. `seen` arrived before them."""
    corrected = {}
    wrong = {}
    steps, latest = [each.step for each in seen[-2:]], seen[-1].time if seen else 0.0
    for save in new:
        entry = save.item.entry
        dated = times[entry.name]
        # The next save of a training is no older than the last one, whatever clock its host has.
        is_next = len(steps) > 1 and 0 < save.step - steps[-1] <= 2 * (steps[-1] - steps[-2])
        is_next &= save.state is State.COMPLETE
        steps += [save.step] if is_next else []
        if is_ahead(dated) or (is_next and dated < latest):
            path = locate(save.item.files[0].path if save.item.files else entry.path)
            likely = likely_time(dated, path) if dated > latest else _changed_at(path)
            if likely != dated:
                wrong[entry.name] = likely
    latest = max([latest, *(times[name] for save in new if (name := save.item.entry.name) not in wrong)])
    following = None
    for name in (save.item.entry.name for save in reversed(new)):
        if name not in wrong:
            following = times[name]
        else:
            # Sharing the time of a higher step puts it just before that one.
            following = corrected[name] = following or max(wrong[name], latest + 0.001)
    return corrected
