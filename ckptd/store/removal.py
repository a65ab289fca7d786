"""Carries out a plan's removals, each after one last look at the disk."""

import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from ckptd.model.copies import copied_path, is_url
from ckptd.model.plan import Decision
from ckptd.model.run import Checkpoint, File, freed_by
from ckptd.model.stored import Facts, TrashEntry
from ckptd.store import held, pins, trash
from ckptd.store.files import locks
from ckptd.store.files.directory import Directory, unless_full
from ckptd.system.files import is_open_elsewhere
from ckptd.system.processes import open_paths


def entry_for(decision: Decision, facts: Facts) -> TrashEntry:
    checkpoint, now = decision.checkpoint, time.time()
    members = checkpoint.going(slimmed=decision.slim is not None)
    files = checkpoint.files_in(members)
    return TrashEntry(
        id=trash.new_id(),
        name=checkpoint.name,
        path=checkpoint.path,
        members=members,
        step=checkpoint.step,
        size=sum(file.size for file in files),
        frees=freed_by(files),
        time=now,
        expires=now + decision.trash_for,
        reasons=(str(decision.slim),) if decision.slim else decision.reasons,
        metrics=checkpoint.metrics,
        first_pass=decision.first_pass,
        slimmed=decision.slim is not None,
        archived_to="" if decision.slim else facts.archived.get(checkpoint.identity, ""),
        sighting=facts.sightings.get(checkpoint.name),
    )


def remove(run: Directory, decision: Decision, entry: TrashEntry, replacement: str = "") -> str:
    """Returns why it must wait, if so. A `replacement` is the slim copy that takes the file's place."""
    with ExitStack() as stack:
        # With no room for the lock, nobody can add a pin either.
        with unless_full() if decision.outright else ExitStack():
            stack.enter_context(locks.editing(run))
        pins.ensure_stored(run)
        if obstacle := _obstacle(run, decision):
            return obstacle
        held.drop(run, entry.members)
        held.drop_from_parts(run, entry.members)

        if decision.outright:
            trash.delete_outright(run, entry)
        else:
            trash.remove(run, entry, replacement)
    return ""


def is_archived(checkpoint: Checkpoint, copy: str) -> bool:
    """Whether each file of a copy that was verified is still there. An object store is not asked."""
    if is_url(copy):
        return True
    destination = Path(copy.removesuffix(copied_path(checkpoint.name)))
    try:
        return all(
            (destination / copied_path(file.path)).lstat().st_size == file.size for file in checkpoint.files
        )
    except OSError:
        return False


def _obstacle(run: Directory, decision: Decision) -> str:
    checkpoint = decision.checkpoint
    if checkpoint.name in pins.read(run).pins:
        return "it has been pinned"
    if not _is_unchanged(run, checkpoint):
        return "it has changed"
    for other in decision.instead:
        if not all(map(run.has, other.files)):
            return f"{other.name}, which stays in its place, has changed or is gone"
    for file in decision.relies_on:
        if not _is_there(file):
            return f"{file.path}, which is better and stays, has changed or is gone"
    # A reader keeps an open file through a rename, but would not find the next one.
    if len(checkpoint.files) > 1 and is_open(run, checkpoint):
        return "another process is reading it"
    return ""


def _is_there(file: File) -> bool:
    with suppress(OSError):
        status = os.lstat(file.path)
        return (status.st_size, status.st_mtime_ns) == (file.size, file.mtime_ns)
    return False


def _is_unchanged(run: Directory, checkpoint: Checkpoint) -> bool:
    now = {(file.path, file.size, file.mtime_ns) for each in checkpoint.members for file in run.files(each)}
    return now == {(file.path, file.size, file.mtime_ns) for file in checkpoint.files}


def is_open(run: Directory, checkpoint: Checkpoint) -> bool:
    """A reader on another host cannot be seen."""
    unknown = set()
    for each in checkpoint.files:
        with suppress(PermissionError), open(run.open_file(each.path), "rb") as file:
            if is_open := is_open_elsewhere(file.fileno()):
                return True
            if is_open is None:
                unknown.add(os.readlink(f"/proc/self/fd/{file.fileno()}"))
    return bool(unknown and unknown & open_paths())
