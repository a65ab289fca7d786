"""The saves that get no copy, whatever the mirror's rules say."""

from collections.abc import Collection

from ckptd.model.run import Checkpoint, State
from ckptd.policy.health import fault_of
from ckptd.policy.situation import Situation

_RANKS = "If the other ranks' files are on other nodes, it cannot be mirrored: save to a shared disk"


def left_out(situation: Situation, copied: Collection[str]) -> tuple[dict[str, str], tuple[str, ...]]:
    """By name, why each is left out, and the names of those that may be sound. `copied` are identities."""
    reasons: dict[str, str] = {}
    lacking = []

    def not_whole(each: Checkpoint, is_replaced: bool) -> None:
        reasons[each.name] = f"it is {each.state}" + f": {each.problem}" * bool(each.problem)
        if each.may_lack_ranks and not is_replaced:
            reasons[each.name] += f". {_RANKS}"
        # What is cut short holds nothing that could be lost.
        if each.state is State.UNREADABLE or (each.may_lack_ranks and not is_replaced):
            lacking.append(each.name)

    for checked in situation.series:
        newest = max((each.step for each in checked.usable), default=-1)
        reasons |= {each.name: "it has diverged" for each in checked.diverged}
        for each in (one for one in checked.series.checkpoints if one.identity not in copied):
            if each.state is not State.COMPLETE:
                not_whole(each, each.step < newest or checked.series.superseded)
            elif each.name in checked.damaged:
                reasons[each.name] = f"it is damaged: {checked.damaged[each.name]}"
    for each in situation.run.unnumbered:
        if each.state is not State.COMPLETE:
            not_whole(each, False)
        elif fault := fault_of(situation.context.facts.health.get(each.stamp)):
            reasons[each.name] = fault
    return reasons, tuple(lacking)
