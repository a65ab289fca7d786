"""What holds when a run passes from one daemon's policy to another's."""

from collections.abc import Sequence

from msgspec.structs import replace

from ckptd.config.policy import Policy
from ckptd.model.plan import Decision, Reason
from ckptd.policy.situation import Situation

_UNARCHIVED = Reason("suspended", "the policy before this one would have archived it")
_NO_TRASH = Reason("no trash", "the rules do not keep it, but the run has no trash")


def differ(one: Policy, other: Policy) -> bool:
    """`exclude` is left out, since its globs count from each daemon's own root."""

    def settings(policy: Policy) -> object:
        table = policy.model_dump(include=set(Policy.model_fields) - {"exclude"})
        return table, policy.limits.budget, policy.limits.min_free

    return settings(one) != settings(other)


def dropped_archive(new: Policy, old: Policy) -> str:
    """Where `old` copies checkpoints that `new` would remove with no copy, if anywhere."""
    pairs = ((new.keep, old.keep), (new.keep_when_done, old.keep_when_done))
    return next((str(was.archive_to) for now, was in pairs if was.archive_to and not now.archive_to), "")


def suspend_removals(situation: Situation, decisions: Sequence[Decision]) -> list[Decision]:
    """An owed archive is not written to, since a run's owner can edit the record that says where it is."""
    reason = _UNARCHIVED if situation.context.owed_archive else _NO_TRASH
    if not (situation.context.owed_archive or situation.context.no_trash):
        return list(decisions)
    return [
        Decision(checkpoint=each.checkpoint, series=each.series, remove=False, why=(reason,))
        if each.remove
        else replace(each, worth=None)
        for each in decisions
    ]
