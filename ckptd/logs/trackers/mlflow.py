"""MLflow's two local stores: a file for each metric of a run, or one SQLite database for all runs."""

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path, PurePath
from typing import Any, BinaryIO

from ckptd.logs.names import role_of
from ckptd.logs.reader import Ending, Head, LineReader, LogReader
from ckptd.logs.row import NUMBER, LogRow

_METRIC_FILE = re.compile(r"(?:.*/)?[0-9a-f]{32}/metrics/(.+)")
# The time in milliseconds, the value and the step. Later releases may add the data set.
_LINE = re.compile(rf"(\d{{10,15}}) ({NUMBER}) (-?\d{{1,18}})(?: (\S+).*)?")
# Anyone can write a database, and a view in it can take any time to compute.
_MAX_INSTRUCTIONS = 500_000_000


def recognise(head: Head) -> LogReader | None:
    if head.part:
        return Database(head)
    named = _METRIC_FILE.fullmatch(str(head.path))
    return MetricFile(head, named[1]) if named else None


class MetricFile(LineReader):
    mixed_units = True

    def __init__(self, head: Head, name: str) -> None:
        super().__init__(head)
        self._name = head.name or name

    def ending(self, line: str, previous: str) -> Ending:
        return "cut"

    def parse(self, line: str) -> LogRow | None:
        if not (found := _LINE.fullmatch(line)) or role_of(self._name)[0] != "score":
            return None
        tags = frozenset([found[4].lower()] if found[4] else ())
        return LogRow(
            {self._name: float(found[2])}, step=float(found[3]), time=int(found[1]) / 1000, tags=tags
        )


class Database(LogReader):
    """One run of a database. `Head.part` is its ID."""

    mixed_units = is_database = True

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self._path, self._run, self._last_row = head.path, head.part, 0

    def rows(self, file: BinaryIO, size: int) -> Iterator[LogRow]:
        names = "SELECT value FROM params WHERE run_uuid = ?1 UNION SELECT name FROM runs WHERE run_uuid = ?1"
        self.mentions.update(str(text) for (text,) in query(self._path, names, self._run) or ())
        rows = query(
            self._path,
            "SELECT rowid, key, value, is_nan, step, timestamp FROM metrics "
            "WHERE run_uuid = ? AND rowid > ? ORDER BY rowid",
            self._run,
            self._last_row,
        )
        self.problem = "" if rows is not None else "it is being written, or is no database of MLflow's"
        for self._last_row, name, value, is_nan, step, time in rows or ():
            is_valid = isinstance(name, str) and all(
                isinstance(each, int | float) for each in (value, step, time)
            )
            if is_valid and role_of(name)[0] == "score":
                # The database has no infinity, so MLflow stores the largest float in its place.
                value = (
                    math.nan if is_nan else value * math.inf if abs(value) == sys.float_info.max else value
                )
                yield LogRow({name: float(value)}, step=float(step), time=time / 1000)


def runs_in(path: Path) -> dict[str, tuple[float, float]] | None:
    """When each run of a database began and ended, by its ID. None if it cannot be read at present."""
    rows = query(path, "SELECT run_uuid, start_time, end_time FROM runs WHERE lifecycle_stage = 'active'")
    if rows is None:
        return None
    return {
        str(run): (began / 1000, ended / 1000 if isinstance(ended, int) else math.inf)
        for run, began, ended in rows
        if isinstance(began, int) and re.fullmatch(r"\w+", str(run))
    }


def has_live_log(path: PurePath) -> bool:
    """Whether a database is open in WAL mode. Its newest rows are then in a file beside it."""
    return os.path.isfile(f"{path}-wal") and os.path.isfile(f"{path}-shm")


def query(path: PurePath, statement: str, *values: object) -> list[Any] | None:
    """Read with no lock, which the trainer could have to wait for. None if it wrote in the meantime."""
    import sqlite3

    def version() -> tuple[int, int, bool]:
        status, journal = os.stat(path), f"{path}-journal"
        return status.st_size, status.st_mtime_ns, os.path.exists(journal) and os.path.getsize(journal) > 0

    try:
        before = version()
        # In WAL mode no reader holds up a writer.
        options = "mode=ro" if has_live_log(path) else "mode=ro&immutable=1"
        with closing(sqlite3.connect(f"{path.as_uri()}?{options}", timeout=0, uri=True)) as database:
            database.set_progress_handler(lambda: 1, _MAX_INSTRUCTIONS)
            rows = database.execute(statement, values).fetchall()
        return rows if version() == before and not before[2] else None
    except (sqlite3.Error, FileNotFoundError):
        return None
