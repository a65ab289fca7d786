"""Empty files and directories that stand where a trainer will delete a checkpoint that ckptd has removed."""

import os
import stat
import time
from collections.abc import Iterable

from ckptd.model.layout import PLACEHOLDER_TIME
from ckptd.model.rotation import Queued
from ckptd.model.stored import JournalEntry
from ckptd.store import journal
from ckptd.store.files.directory import Directory, temporary_name


def is_placeholder(run: Directory, path: str) -> bool:
    status = run.status(path)
    if status is None or status.st_mtime != PLACEHOLDER_TIME:
        return False
    return not run.names(path) if stat.S_ISDIR(status.st_mode) else not status.st_size


def make(run: Directory, save: Queued) -> None:
    journal.append(run, JournalEntry(time=time.time(), event="placeholder", name=save.name))
    for member in save.members:
        with run.parent_of(member.removesuffix("/"), create=True) as (parent, name):
            if parent.status(name) is None:
                # It is dated before it gets its name, so that it is never the newest save.
                temporary, flags = temporary_name(), os.O_WRONLY | os.O_CREAT
                is_directory = member.endswith("/")
                os.close(
                    parent.child(temporary, create=True).fd
                    if is_directory
                    else parent.open_file(temporary, flags)
                )
                parent.set_time(temporary, PLACEHOLDER_TIME * 10**9)
                parent.move(temporary, parent, name)


def delete(run: Directory, members: Iterable[str]) -> None:
    for path in (member.removesuffix("/") for member in members):
        if is_placeholder(run, path):
            run.delete(path)
