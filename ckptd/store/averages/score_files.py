"""Writes a run's evaluations beside its averages: one CSV, and TensorBoard events with one curve a model."""

import csv
import io
import os
import re
import struct
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from ckptd.logs.trackers.tensorboard import masked_crc
from ckptd.model.errors import CkptdError
from ckptd.model.evaluation import Point
from ckptd.model.layout import OWN_EVENTS, OWN_TABLE, STATE
from ckptd.model.metric import meaning_of
from ckptd.model.text import printable
from ckptd.store.averages import outputs
from ckptd.store.files import locks, records
from ckptd.store.files.directory import Directory
from ckptd.store.files.run_directory import RunDirectory

TENSORBOARD = "tensorboard"
_LONGEST_NAME = 60
_EMPTIED_STAYS = 3600.0
_INT64 = range(-(2**63), 2**63)

# By the curve's name, in step order.
Curves = Mapping[str, Sequence[Point]]


def write(run: RunDirectory, directory: Path, curves: Curves, tags: Collection[str]) -> None:
    """`tags` are those of the trainer's own events. A file that already says the same is left as it is."""
    with locks.editing(run), run.output_directory(directory, create=True) as opened:
        place = Directory(opened.fd, opened.path, opened)
        # These hold scores, as the state does.
        place.mode &= ~outputs.closed_like(run, STATE, place)
        if (table := _table(curves)) != place.read(OWN_TABLE, records.MAX_RECORD_BYTES):
            place.write(OWN_TABLE, table, durable=False)
        with place.child(TENSORBOARD, create=True) as boards:
            by_directory = {_directory_name(name): points for name, points in curves.items()}
            for name in sorted({*boards.names(), *by_directory}):
                if name in by_directory:
                    with boards.child(name, create=True) as board:
                        _write_events(board, by_directory[name], tags)
                else:
                    _drop_events(boards, name)


def _cell(text: str) -> str:
    """A spreadsheet would take a cell that starts with one of these signs for a formula."""
    return "'" * text.startswith(("=", "+", "-", "@")) + printable(text)


def _table(curves: Curves) -> bytes:
    names = sorted({name for points in curves.values() for each in points for name in each.metrics})
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    # A command may print a number under the name of one of the first two columns.
    writer.writerow(
        ["model", "step", *(_cell(f"eval_{name}" if name in ("model", "step") else name) for name in names)]
    )
    writer.writerows(
        [_cell(model), each.subject.step, *(each.metrics.get(name, "") for name in names)]
        for model, points in curves.items()
        for each in points
    )
    return text.getvalue().encode()


def _directory_name(curve: str) -> str:
    """The name comes from a record that others may have edited."""
    return re.sub(r"^\.|^$|/", "_", printable(curve))[-_LONGEST_NAME:]


def _event_files(board: Directory) -> dict[int, str]:
    return {int(found[1]): name for name in board.names() if (found := OWN_EVENTS.fullmatch(name))}


def _drop_events(boards: Directory, name: str) -> None:
    """Of a curve that has gone, or has another name by now."""
    with suppress(CkptdError), boards.child(name) as board:
        for file in _event_files(board).values():
            _retire(board, file)


def _retire(board: Directory, file: str) -> None:
    """A running TensorBoard never gets past a file that vanishes while it reads there, so that is emptied."""
    status = board.status(file)
    if status and status.st_size:
        board.write(file, b"", durable=False)
    elif status and time.time() - status.st_mtime > _EMPTIED_STAYS:
        board.delete(file)


def _write_events(board: Directory, points: Sequence[Point], tags: Collection[str]) -> None:
    """A running TensorBoard reads on from where it stopped. So a file only grows, or gives way to another."""
    data, files = b"".join(map(_framed, _events(points, tags))), _event_files(board)
    number = max(files, default=0)
    name = files.get(number)
    status = board.status(name) if name else None
    written = board.read(name, records.MAX_RECORD_BYTES) if name else None
    # Appending through a hard link would change a copy of the run.
    if name and status and status.st_nlink == 1 and written and data.startswith(written):
        if data != written:
            with open(board.open_file(name, os.O_WRONLY | os.O_APPEND), "ab") as file:
                file.write(data[len(written) :])
    else:
        # TensorBoard reads files in the order of their names, and remembers those that are gone.
        name = f"events.out.tfevents.{max(number + 1, time.time_ns())}{STATE}"
        board.write(name, data, durable=False)
    for other in set(files.values()) - {name}:
        _retire(board, other)


def _tag(name: str, tags: Collection[str]) -> str:
    """TensorBoard draws one chart a tag, so a metric gets the trainer's tag for it, as `eval/loss`."""
    alike = [each for each in tags if meaning_of(each) == meaning_of(name)]
    return alike[0] if len(alike) == 1 else name


def _events(points: Sequence[Point], tags: Collection[str]) -> Iterator[bytes]:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]

    start, tag_of = points[0].subject.saved, cache(lambda name: _tag(name, tags))
    yield Event(wall_time=start, file_version="brain.Event:2").SerializeToString()
    # A TensorBoard that has read an earlier file of this curve forgets its points at this event.
    yield Event(wall_time=start, session_log=SessionLog(status=SessionLog.START)).SerializeToString()
    for each in points:
        if each.subject.step in _INT64:
            event = Event(wall_time=each.subject.saved, step=each.subject.step)
            for name, score in sorted(each.metrics.items()):
                event.summary.value.add(tag=printable(tag_of(name)), simple_value=score)
            yield event.SerializeToString()


def _framed(record: bytes) -> bytes:
    length = struct.pack("<Q", len(record))
    return b"".join(part + struct.pack("<I", masked_crc((part,))) for part in (length, record))
