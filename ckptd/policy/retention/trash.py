"""How long the trash keeps what goes, and what leaves it now."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from ckptd.model.plan import Decision, Purge
from ckptd.model.stored import TrashEntry
from ckptd.policy import sizes
from ckptd.policy.situation import Situation

# A policy that meets a run for the first time may be a mistake, so its removals can be undone for longer.
FIRST_PASS_TRASH_FOR = 24 * 3600.0
# The kind of reason that a sweep gives. It may take all that is left of a run.
SWEEP = "sweep"
SWEEP_TRASH_FOR = 24 * 3600.0


def is_swept(decision: Decision) -> bool:
    return decision.remove and decision.why[0].kind == SWEEP


def for_a_day(decision: Decision, trash_for: float) -> Decision:
    """Like what a first pass removes, it is the last to leave the trash when room is short."""
    return replace(decision, first_pass=True, trash_for=max(trash_for, SWEEP_TRASH_FOR))


def with_trash_times(situation: Situation, decisions: Sequence[Decision]) -> list[Decision]:
    keep, context = situation.keep, situation.context
    first_pass_at = context.facts.first_pass_at
    longer = keep.trash_for if "trash_for" in keep.model_fields_set else FIRST_PASS_TRASH_FOR

    def timed(each: Decision) -> Decision:
        is_early = first_pass_at is not None and each.checkpoint.time <= first_pass_at
        first_pass = is_early or context.pruning is not None
        return replace(
            each,
            first_pass=first_pass,
            trash_for=longer if first_pass else keep.trash_for,
            purged_early=each.checkpoint.name in context.pressure.purge,
        )

    result = [timed(each) if each.remove or each.slim else each for each in decisions]
    if context.verdict:
        result = [for_a_day(each, keep.trash_for) if is_swept(each) else each for each in result]
    due = [position for position, each in enumerate(result) if each.remove and not each.waits_for]
    if due and _has_no_byte_left(situation) and not any(entry.frees for entry in context.trash):
        result[due[0]] = replace(result[due[0]], outright=True, purged_early=True)
    return result


def _has_no_byte_left(situation: Situation) -> bool:
    failed = situation.context.failed_write
    return failed is not None and failed.job is None


def purges(situation: Situation, reserve: int) -> list[Purge]:
    """`reserve` is the room that the run's next saves need."""
    context = situation.context
    if situation.run.doubt:
        return []
    reasons = dict.fromkeys(context.pressure.purge, "room is short")
    if _has_no_byte_left(situation):
        reasons |= dict.fromkeys(_oldest(context.trash, 1), "the disk is full")
    elif reserve and context.failed_write and (job := context.failed_write.job):
        # A quota that the file system does not report would fail the trainer's next save too.
        needed = reserve + (0 if job.optional else job.bytes)
        reasons |= dict.fromkeys(_oldest(context.trash, needed), "room is short")
    reasons |= {entry.id: "trash_for has passed" for entry in context.trash if entry.expires <= situation.now}
    return [Purge(entry, reasons[entry.id]) for entry in context.trash if entry.id in reasons]


def _oldest(entries: Iterable[TrashEntry], needed: int) -> list[str]:
    chosen, _ = sizes.enough(((entry.id, entry.frees) for entry in sorted(entries, key=purge_order)), needed)
    return chosen


def purge_order(entry: TrashEntry) -> tuple[bool, float, int]:
    """The oldest first, and what a first pass removed last."""
    return entry.first_pass, entry.time, entry.step
