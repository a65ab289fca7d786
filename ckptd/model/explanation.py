"""How a run was understood, for `ckptd plan --explain`. Paths are relative to the run."""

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
    """Where one score of one checkpoint came from."""

    checkpoint: str
    metric: str
    file: str
    # None in a format that has no lines, such as an event file or the checkpoint itself.
    line: int | None = None
    # The log's counter, by the name that it has there, and its value in that row.
    counter: str = ""
    count: float | None = None
    # How the row was tied to the checkpoint, where that is not by an equal number.
    note: str = ""


class Explanation(Struct, frozen=True, kw_only=True):
    entries: tuple[EntryVerdict, ...] = ()
    logs: tuple[LogVerdict, ...] = ()
    scores: tuple[ScoreOrigin, ...] = ()
