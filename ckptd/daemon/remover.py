"""Carries out the removals, slimming and purges of one run, and logs each."""

import time
from contextlib import ExitStack

from msgspec.structs import replace

from ckptd.daemon.run_log import RunLog
from ckptd.model.plan import Decision
from ckptd.model.stored import TrashEntry
from ckptd.model.text import duration_text, listed
from ckptd.policy import space
from ckptd.store import locks, removal, trash
from ckptd.store.directory import Directory, unless_full
from ckptd.survey.surveyor import Survey

BRAKE_HOLDS_FOR = 24 * 3600.0


def _holds_for(survey: Survey, braked: bool) -> float:
    keep = survey.keep
    default = "trash_for" not in keep.model_fields_set
    own = BRAKE_HOLDS_FOR if braked and default else keep.trash_for
    return max([own, *(policy.keep.trash_for for policy in survey.inherited)])


def entry_for(survey: Survey, decision: Decision) -> TrashEntry:
    checkpoint, facts = decision.checkpoint, survey.context.facts
    members, reasons = checkpoint.members, decision.reasons
    if decision.slim:
        members = checkpoint.optimizer_members or (checkpoint.source,)
        reasons = (f"optimizer state stays only in the newest {survey.keep.optimizer_last}",)
    inside = tuple(f"{member}/" for member in members)
    files = tuple(file for file in checkpoint.files if file.path in members or file.path.startswith(inside))
    braked = facts.braked_at is not None and checkpoint.time <= facts.braked_at
    now = time.time()
    return TrashEntry(
        id=trash.new_id(),
        name=checkpoint.name,
        path=checkpoint.path,
        members=members,
        step=checkpoint.step,
        size=sum(file.size for file in files),
        frees=space.freed_by([replace(checkpoint, files=files)]),
        time=now,
        expires=now + _holds_for(survey, braked),
        reasons=reasons,
        metrics=checkpoint.metrics,
        braked=braked,
        slimmed=decision.slim,
        archived_to="" if decision.slim else facts.archived.get(checkpoint.identity, ""),
        sighting=facts.sightings.get(checkpoint.name),
    )


def announce_brake(survey: Survey, log: RunLog) -> None:
    removals = survey.plan.removals
    holds = _holds_for(survey, braked=True)
    undo = f"`ckptd trash restore` undoes it for {duration_text(holds)}" if holds else "trash_for is 0"
    log.say(
        "warning",
        "about to remove",
        count=len(removals),
        bytes=survey.plan.freeable,
        checkpoints=listed((each.checkpoint.name for each in removals), 50),
        reason=f"a first pass, or a stricter policy; {undo}",
    )


def remove(
    directory: Directory,
    decision: Decision,
    entry: TrashEntry,
    log: RunLog,
    replacement: tuple[Directory, str] | None = None,
) -> bool:
    """Returns False if a last look shows that it must wait."""
    about = log.about(decision.checkpoint)
    with locks.editing(directory):
        if obstacle := removal.obstacle(directory, decision):
            log.say_once(f"obstacle {entry.name}", "info", "removal waits", **about, reason=obstacle)
            return False
        trash.remove(directory, entry, replacement)
    log.forget(f"obstacle {entry.name}")
    archived = {"archived_to": entry.archived_to} if entry.archived_to else {}
    event = "slim" if entry.slimmed else "remove"
    log.say("info", event, **about, reason="; ".join(entry.reasons), bytes=entry.size, **archived)
    return True


def delete_outright(directory: Directory, decision: Decision, entry: TrashEntry, log: RunLog) -> bool:
    """The last resort on a disk with no byte left and no trash to empty."""
    with ExitStack() as stack:
        # With no room for the lock, nobody can add a pin either.
        with unless_full():
            stack.enter_context(locks.editing(directory))
        if removal.obstacle(directory, decision):
            return False
        reason = f"{'; '.join(entry.reasons)}; deleted at once, since the disk is full"
        log.say("warning", "remove", **log.about(decision.checkpoint), reason=reason, bytes=entry.size)
        trash.delete_outright(directory, entry)
    log.say("debug", "purge", checkpoint=str(directory.path / entry.path), bytes=entry.frees)
    return True


def purge(directory: Directory, entry: TrashEntry, why: str, log: RunLog) -> None:
    with locks.editing(directory):
        trash.purge(directory, entry, why)
    log.say("info", "purge", checkpoint=str(directory.path / entry.path), reason=why, bytes=entry.frees)
