"""How a run was understood, for `ckptd plan --explain`. Paths are relative to the run."""

import shlex
from pathlib import Path

from msgspec import Struct


class EntryVerdict(Struct, frozen=True, kw_only=True):
    """Why a file or a directory is or is not a checkpoint."""

    path: str
    is_checkpoint: bool
    why: str


class LogVerdict(Struct, frozen=True, kw_only=True):
    """A file that may hold scores, and what came of reading it."""

    path: str
    is_read: bool
    metrics: tuple[str, ...] = ()
    # Why it was not read, or gave no score.
    note: str = ""


class ScoreOrigin(Struct, frozen=True, kw_only=True):
    checkpoint: str
    metric: str
    score: float
    # In words: "log.csv, line 7, epoch 3".
    origin: str


class Explanation(Struct, frozen=True, kw_only=True):
    # The run, or a directory in which none was found.
    path: Path
    entries: tuple[EntryVerdict, ...] = ()
    logs: tuple[LogVerdict, ...] = ()
    scores: tuple[ScoreOrigin, ...] = ()


class Hint(Struct, frozen=True):
    """What to add to the command that was just typed, so that ckptd understands a directory."""

    why: str
    # Empty where no setting would help.
    flags: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.why}; add {shlex.join(self.flags)}" if self.flags else self.why
