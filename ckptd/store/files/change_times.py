"""Keeps the trainer's newest save the newest by change time, by which some scripts resume.

A link, a rename and a new average each get a new change time, and nothing sets one back.
"""

import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress

from ckptd.model.errors import CkptdError
from ckptd.model.layout import AVERAGED, is_state
from ckptd.model.run import Checkpoint
from ckptd.store.files.directory import Directory

# Change times come from a clock that ticks every few milliseconds, or on some file systems each second.
_PAUSES = (0.001, 0.003, 0.01, 0.1, 1.0)


def of(run: Directory, checkpoint: Checkpoint) -> int:
    """`Checkpoint.ctime_ns`, as it is now."""
    statuses = (run.status(file.path) for file in checkpoint.files)
    return max((status.st_ctime_ns for status in statuses if status), default=0)


def renew_newest(run: Directory, members: Iterable[str]) -> None:
    """Renew the newest of each kind of entry that is beside these and no older, in order of age."""
    statuses: dict[str, os.stat_result] = {}
    for member in members:
        with suppress(CkptdError):
            statuses |= {member: status} if not is_state(member) and (status := run.status(member)) else {}
    since = min((status.st_mtime_ns for status in statuses.values()), default=0)
    endings = {_ending(each) for each in statuses}
    newest: dict[str, tuple[int, int, str]] = {}
    for directory in {each.rpartition("/")[0] for each in statuses}:
        for name in run.names(directory):
            path = f"{directory}/{name}".removeprefix("/")
            status = run.status(path) if _ending(name) in endings and name[0] != "." else None
            if status and status.st_mtime_ns >= since and name != AVERAGED:
                kind, order = re.sub(r"\d+", "#", path), (status.st_mtime_ns, len(path), path)
                newest[kind] = max(order, newest.get(kind, order))
    latest = None
    for *_, path in sorted(newest.values()):
        with suppress(OSError, CkptdError):
            latest = latest or _renew(run, path)
            for pause in _PAUSES:
                if _renew(run, path) > latest:
                    break
                time.sleep(pause)
            latest = max(_renew(run, each) for each in (*(file.path for file in run.files(path)), path))


def _ending(name: str) -> str:
    return re.sub(r".*?(\.[A-Za-z]\w*)?$", r"\1", name, count=1, flags=re.DOTALL)


def _renew(run: Directory, path: str) -> int:
    with run.parent_of(path) as (parent, name):
        os.chown(name, -1, -1, dir_fd=parent.fd, follow_symlinks=False)
        return os.stat(name, dir_fd=parent.fd, follow_symlinks=False).st_ctime_ns
