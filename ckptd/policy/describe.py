"""A policy in one sentence, and whether one policy is stricter than another."""

from ckptd.config.average import Average
from ckptd.config.policy import Keep, Policy
from ckptd.model.text import duration_text, size_text
from ckptd.policy.rules import RULES


def _joined(parts: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))


def _kept(keep: Keep) -> str:
    if not keep.has_rule:
        return "remove nothing, since no rule is set"
    parts = [part for rule in RULES for part in rule.describe(keep)]
    if keep.archive_to:
        rest = f"move the rest to {keep.archive_to}"
    elif keep.trash_for:
        rest = f"hold the rest in the trash for {duration_text(keep.trash_for)}"
    else:
        rest = "delete the rest at once"
    return f"keep {_joined(parts)}; {rest}"


def _averaged(average: Average) -> str:
    by = f" by {average.metric.name}" if average.metric else ""
    if average.running:
        return f"a running {average.running} of all"
    if average.last == "auto":
        return f"the window that scores best{by}"
    inputs = f"the best {average.count}{by}" if average.ranked else f"the last {average.count}"
    return f"a greedy soup of {inputs}" if average.soup else inputs


def describe(policy: Policy) -> str:
    parts = [_kept(policy.keep)]
    if policy.keep.optimizer_last:
        parts.append(f"keep optimizer state in the newest {policy.keep.optimizer_last}")
    if policy.keep.budget:
        parts.append(f"{'evict down to' if policy.evict else 'warn above'} {size_text(policy.keep.budget)}")
    averages = [_averaged(each) for each in policy.averages]
    parts.append(f"average {_joined(averages)}" if averages else "average nothing")
    if policy.done.keep.model_fields_set:
        parts.append(f"once done, {_kept(policy.keep_when_done).partition(';')[0]}")
    sentence = "; ".join(parts)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _keeps_less(new: Keep, old: Keep) -> bool:
    slims = new.optimizer_last is not None and new.optimizer_last < (old.optimizer_last or float("inf"))
    if slims or not new.has_rule:
        return slims
    return not old.has_rule or any(rule.keeps_less(new, old) for rule in RULES)


def is_stricter(new: Policy, old: Policy) -> bool:
    """Whether `new` may remove something that `old` keeps."""

    def held(policy: Policy) -> set[tuple[object, ...]]:
        return {
            (each.last, each.count, each.by, each.stride, each.from_step, each.to_step)
            for each in policy.average or ()
        }

    def ends(policy: Policy) -> tuple[object, ...]:
        return policy.done.marker, policy.done.idle_for

    return (
        _keeps_less(new.keep, old.keep)
        or _keeps_less(new.keep_when_done, old.keep_when_done if ends(new) == ends(old) else old.keep)
        or (new.keep.has_rule and not held(old) <= held(new))
        or (new.evict and (not old.evict or (new.keep.budget or 0) < (old.keep.budget or 0)))
    )
