"""The disk that runs use, by owner and against each budget. These fields are public."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct

from ckptd.survey.ledger import Ledger
from ckptd.survey.look import Found
from ckptd.survey.surveyor import user_name


class OwnerTotal(Struct, frozen=True):
    owner: str
    uid: int
    runs: int
    # The trash is part of what is used.
    used_bytes: int
    trash_bytes: int


class BudgetTotal(Struct, frozen=True):
    # A watch's root, or a run.
    path: Path
    kind: Literal["watch", "run"]
    budget_bytes: int
    used_bytes: int
    evict: bool


def _used(runs: Sequence[Found]) -> int:
    return Ledger(each.survey for each in runs).used


def by_owner(runs: Sequence[Found]) -> list[OwnerTotal]:
    """The largest comes first."""
    owned = defaultdict(list)
    for each in runs:
        owned[each.uid].append(each)
    totals = (
        OwnerTotal(user_name(uid), uid, len(own), _used(own), sum(each.survey.plan.trash for each in own))
        for uid, own in owned.items()
    )
    return sorted(totals, key=lambda each: -each.used_bytes)


def by_budget(runs: Sequence[Found]) -> Iterator[BudgetTotal]:
    """A watch's budget is left out where the command looks at only a part of the watch."""
    watches = defaultdict(list)
    for each in runs:
        if each.budget:
            watches[each.budget.root, each.budget.bytes].append((each, each.budget.evict))
    for (root, size), below in watches.items():
        members, evicts = zip(*below, strict=True)
        yield BudgetTotal(root, "watch", size, _used(members), all(evicts))
    for policy, plan in ((each.survey.policy, each.survey.plan) for each in runs):
        if budget := (policy.keep if plan.done_at is None else policy.keep_when_done).budget:
            yield BudgetTotal(plan.run.path, "run", budget, plan.used, policy.evict)
