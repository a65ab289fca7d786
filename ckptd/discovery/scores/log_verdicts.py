"""Says of each log of a run whether it was read, and what it holds."""

import os
from collections.abc import Iterator
from pathlib import Path

from ckptd.discovery.scores.log_set import LogSet
from ckptd.model.explanation import LogVerdict


def log_verdicts(run: Path, log_set: LogSet) -> Iterator[LogVerdict]:
    for entry in dict.fromkeys((*log_set.found, *log_set.failures)):
        path = os.path.relpath(entry[0], run)
        if log := log_set.logs.get(entry):
            names = sorted({key.name for key in (*log.segments, *log.labelled)})
            yield LogVerdict(path=path, is_read=True, metrics=tuple(names), note=log.problem)
        else:
            yield LogVerdict(path=path, is_read=False, note=log_set.why_unused(entry))
