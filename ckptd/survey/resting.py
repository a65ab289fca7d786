"""Lets a restarted daemon take up the survey of a run that called for nothing, if the run has not changed.

Such a survey never removes or starts anything: an event, a timer or a limit brings a whole new look first.
So a change that went unnoticed here would only be acted on later, as after a lost event.
"""

import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from zlib_ng import zlib_ng

from ckptd.discovery.disk import GONE
from ckptd.model.context import Context
from ckptd.model.errors import CkptdError
from ckptd.model.layout import STATE
from ckptd.model.plan import Plan
from ckptd.model.run import Run, digest
from ckptd.store import state
from ckptd.store.directory import Directory
from ckptd.survey.survey import calls_for_nothing

RECORD = f"{STATE}/resting.cache"
# A run with more entries than this, such as one that holds a data set, is simply surveyed again.
_MAX_ENTRIES = 5000
_MAX_BYTES = 16 << 20
# These change with the daemon and not with the run.
_OF_THE_DAEMON = frozenset(
    (
        "lock",
        "claim",
        "edit.lock",
        "owner.json",
        "standby.json",
        "standby.lock",
        "cache.json",
        "resting.cache",
    )
)


class Resting(Struct, frozen=True, kw_only=True):
    plan: Plan
    context: Context
    # The run that the plan was made from. Stored only where it is not the plan's own.
    run: Run | None = None
    # When the passing of time alone calls for another look.
    due_at: float | None
    # A hash of the daemon's settings, and of the status of each file that the survey may depend on.
    seen: str = ""


def store(directory: Directory, resting: Resting, settings: object, looked_at_ns: int) -> None:
    """Nothing is stored if a file has changed since the look began. A failure to write is no error."""
    with suppress(OSError, CkptdError, UnicodeError, OverflowError):
        if not (seen := _seen(resting, settings, looked_at_ns)):
            return
        if resting.run == resting.plan.run:
            resting = replace(resting, run=None)
        # Compressed, it takes a tenth of the room, and its checksum shows what a power cut has damaged.
        data = zlib_ng.compress(_ENCODER.encode(replace(resting, seen=seen)), 1)
        if directory.read(RECORD, _MAX_BYTES) != data:
            directory.write(RECORD, data, durable=False)


def load(directory: Directory, home: Path, settings: object) -> Resting | None:
    """None unless all is as it was when the record was stored."""
    with suppress(OSError, CkptdError, msgspec.MsgspecError, zlib_ng.error):  # type: ignore[arg-type]
        inflater = zlib_ng.decompressobj()
        body = inflater.decompress(directory.read(RECORD, _MAX_BYTES) or b"", _MAX_BYTES)
        if not inflater.eof:
            return None
        resting = _decoder().decode(body)
        run = resting.plan.run
        if (
            (run.path, run.home) == (directory.path, home)
            and (resting.due_at is None or time.time() < resting.due_at)
            and calls_for_nothing(resting.plan)
            and _seen(resting, settings) == resting.seen != ""
        ):
            return _with_shared_parts(resting)
    return None


def _with_shared_parts(resting: Resting) -> Resting:
    """What was one object before it was stored becomes one again, which halves the memory."""
    plan, facts = resting.plan, resting.context.facts
    known = {each.name: each for each in plan.run.checkpoints}
    decisions = [
        replace(each, checkpoint=same)
        if (same := known.get(each.checkpoint.name)) == each.checkpoint
        else each
        for each in plan.decisions
    ]
    if facts.sightings == plan.run.sightings:
        facts = replace(facts, sightings=plan.run.sightings)
    return replace(
        resting, plan=replace(plan, decisions=tuple(decisions)), context=replace(resting.context, facts=facts)
    )


# A record names the same few paths several times.
_path = lru_cache(maxsize=8)(Path)


def _path_of(kind: type, value: Any) -> Path:
    if kind is not Path:
        raise NotImplementedError(kind)
    return _path(value)


_ENCODER = msgspec.msgpack.Encoder(enc_hook=os.fspath)


@cache
def _decoder() -> "msgspec.msgpack.Decoder[Resting]":
    return msgspec.msgpack.Decoder(Resting, dec_hook=_path_of)


@cache
def _installation() -> object:
    """It changes with each upgrade, and with each extra that is installed."""
    places = Path(__file__).parents[2], Path(msgspec.__file__).parents[1]
    return sys.version, [each.stat().st_mtime_ns for each in places]


def _seen(resting: Resting, settings: object, since_ns: int | None = None) -> str:
    """Empty if there are too many entries, or if one has changed since that time."""
    found: list[tuple[object, ...]] = []
    home = resting.plan.run.home
    # The daemon itself writes to these after a look.
    own = (f"{home}/{STATE}", f"{home}/{state.FACTS}")
    for path, status in _statuses(resting):
        if len(found) == _MAX_ENTRIES or (since_ns and status.st_ctime_ns >= since_ns and path not in own):
            return ""
        if stat.S_ISDIR(status.st_mode):
            found.append((path, status.st_ino, status.st_mode, status.st_uid, status.st_gid))
        else:
            found.append((path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return digest(_installation(), os.geteuid(), settings, sorted(found))


def _statuses(resting: Resting) -> Iterator[tuple[str, os.stat_result]]:
    """Of all that is in the run and its home, and of its logs, averages and archived copies elsewhere."""
    plan, context = resting.plan, resting.context
    trees = {str(plan.run.path), str(plan.run.home)}
    inside, own_state = tuple(f"{each}/" for each in trees), f"{plan.run.home}/{STATE}"
    outputs = (*context.outputs, *(each.output for each in plan.averages))
    near = {*map(str, plan.run.log_directories), *(os.path.dirname(each) for each in outputs)}
    pending = [(each, True) for each in trees]
    pending += ((each, False) for each in near - trees if not each.startswith(inside))
    # A log may be a symlink to a file that is in none of these directories.
    for path in (*dict(pending), *map(str, plan.run.log_files), *context.facts.archived.values()):
        with suppress(*GONE):
            yield path, os.stat(path)
    while pending:
        directory, descends = pending.pop()
        with suppress(*GONE), os.scandir(directory) as entries:
            left_out = _OF_THE_DAEMON if directory == own_state else ()
            for entry in entries:
                if entry.name not in left_out:
                    yield entry.path, entry.stat(follow_symlinks=False)
                    if descends and entry.is_dir(follow_symlinks=False):
                        pending.append((entry.path, True))
