"""The run's record of removals, restores and pins: one JSON object a line."""

import os
from contextlib import suppress

from ckptd.model.errors import CkptdError
from ckptd.model.layout import STATE
from ckptd.model.stored import JournalEntry
from ckptd.store import records
from ckptd.store.directory import Directory

JOURNAL = f"{STATE}/journal.jsonl"


def append(run: Directory, *lines: JournalEntry) -> None:
    status = run.status(JOURNAL)
    # Appending through a hard link would write to a file outside the run.
    if status and status.st_nlink > 1:
        run.write(JOURNAL, run.read(JOURNAL, records.MAX_RECORD_BYTES) or b"")
    fd = run.open_file(JOURNAL, os.O_RDWR | os.O_APPEND | os.O_CREAT)
    with open(fd, "ab") as file:
        size = os.fstat(fd).st_size
        # A crash or a full disk may have cut the last line short.
        torn = size > 0 and os.pread(fd, 1, size - 1) != b"\n"
        file.write(b"\n" * torn + b"".join(map(records.encode, lines)))
        file.flush()
        os.fsync(fd)


def entries(run: Directory) -> list[JournalEntry]:
    """Oldest first. A line that was cut short or edited is left out."""
    found = []
    for line in (run.read(JOURNAL, records.MAX_RECORD_BYTES) or b"").splitlines():
        with suppress(CkptdError):
            found.append(records.decode(line, JournalEntry, run.path))
    return found
