"""A policy in one sentence, and whether one policy is stricter than another."""

from ckptd.config.average import Average
from ckptd.config.policy import Keep, Policy
from ckptd.model.text import duration_text, size_text


def _joined(parts: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))


def _kept(keep: Keep) -> str:
    if not keep.has_rule:
        return "remove nothing, since no rule is set"
    best = "the best" if (keep.max_save or 1) == 1 else f"the {keep.max_save} best"
    parts = [f"{best} by {each.name} ({'highest' if each.maximize else 'lowest'})" for each in keep.metrics]
    parts.append("the newest" if keep.newest_places == 1 else f"the {keep.newest_places} newest")
    if keep.every:
        parts.append(f"one every {keep.every} steps")
    if keep.within is not None:
        parts.append(f"all within {duration_text(keep.within)} of the newest")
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
    return (
        not old.has_rule
        or new.newest_places < old.newest_places
        or not set(old.best_by) <= set(new.best_by)
        or (bool(old.best_by) and (new.max_save or 1) < (old.max_save or 1))
        or (old.every is not None and (new.every is None or old.every % new.every != 0))
        or (old.within is not None and (new.within is None or new.within < old.within))
        or (bool(new.best_by) and new.unscored_for < old.unscored_for)
    )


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
