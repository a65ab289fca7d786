"""A policy in one sentence, and whether one policy is stricter than another."""

from collections.abc import Iterator

from ckptd.config.average import Average
from ckptd.config.policy import Keep, Policy
from ckptd.model.text import duration_text, size_text
from ckptd.policy.retention.rules import RULES
from ckptd.policy.sweep.verdicts import best_runs


def _joined(parts: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))


def _kept(keep: Keep, evicts: bool) -> str:
    if not keep.has_rule:
        return "keep all that there is room for" if evicts else "remove nothing, since no rule is set"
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
    if average.running == "power":
        return f"all by a power of the step (gamma {average.gamma:g})"
    if average.running:
        return f"a running {average.running} of all"
    if average.last == "auto":
        return f"the window that scores best{by}"
    inputs = f"the best {average.count}{by}" if average.ranked else f"the last {average.count}"
    return f"a greedy soup of {inputs}" if average.soup else inputs


def _limited(policy: Policy) -> list[str]:
    verb, limits, parts = "evict down to" if policy.evict else "warn above", policy.limits, []
    if policy.keep.budget:
        parts.append(f"{verb} {size_text(policy.keep.budget)}")
    if limits.budget:
        parts.append(f"{verb} a budget of {size_text(limits.budget)} for all runs together")
    if floor := limits.min_free:
        free = floor if isinstance(floor, str) else size_text(floor)
        parts.append(f"{'evict to leave' if policy.evict else 'leave'} {free} of the disk free")
    return parts


def _clauses(policy: Policy) -> Iterator[tuple[str, str]]:
    """Each part of a policy in words, with its topic."""
    limited = _limited(policy)
    evicts = policy.evict and bool(limited)
    kept, _, rest = _kept(policy.keep, evicts).partition("; ")
    metric = policy.sweep_metric
    yield "rule", kept if policy.keep.has_rule or evicts or not metric else "keep all of a run's checkpoints"
    yield from [("removals", rest)] * bool(rest)
    if policy.sweep and metric:
        best = f"the {best_runs(policy.sweep.keep_runs)} by {metric.name}"
        yield "sweep", f"remove all the models of a run that has ended outside {best}"
    if (count := policy.keep.optimizer_last) is not None:
        yield "slimming", f"keep optimizer state in the newest {count or 'until the run has ended'}"
    yield from (("room", each) for each in (*limited, *["never evict a run's best or newest"] * evicts))
    averages = [_averaged(each) for each in policy.averages]
    yield "averages", f"average {_joined(averages)}" if averages else "average nothing"
    if mirror := policy.mirror:
        rules = [part for rule in RULES for part in rule.describe(mirror.rules)]
        yield "copies", f"mirror {_joined(rules) if mirror.rules.has_rule else 'all'} to {mirror.to}"
    if policy.done.keep.model_fields_set:
        done = policy.keep_when_done
        words = f"once done, {_kept(done, evicts or bool(policy.evict and done.budget)).partition(';')[0]}"
        if done.budget and done.budget != policy.keep.budget:
            words += f", and {'evict down to' if policy.evict else 'warn above'} {size_text(done.budget)}"
        yield "the end", words
    if policy.limits.other_users:
        yield "users", "act on other users' runs too"


def as_rows(policy: Policy) -> list[tuple[str, str]]:
    """The policy's sentence as a table, in which each rule has a row."""
    rows = list(_clauses(policy))
    rules = [("rule", f"keep {part}") for rule in RULES for part in rule.describe(policy.keep)]
    (topic, first), *rest = [*rules, *rows[1:]] if policy.keep.has_rule else rows
    return [(topic, _capitalised(first)), *rest]


def _capitalised(words: str) -> str:
    return words[0].upper() + words[1:]


def describe(policy: Policy) -> str:
    return _capitalised("; ".join(words for _, words in _clauses(policy))) + "."


def _keeps_less(new: Keep, old: Keep) -> bool:
    now, was = new.optimizer_last, old.optimizer_last
    slims = now is not None and (was is None or now < was)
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

    def budgets(policy: Policy) -> list[float]:
        sizes = policy.keep.budget, policy.keep_when_done.budget, policy.limits.budget
        return [size or float("inf") for size in sizes]

    def ends(policy: Policy) -> tuple[object, ...]:
        return policy.done.marker, policy.done.idle_for

    return (
        _keeps_less(new.keep, old.keep)
        or _keeps_less(new.keep_when_done, old.keep_when_done if ends(new) == ends(old) else old.keep)
        or (new.keep.has_rule and not held(old) <= held(new))
        or (new.evict and not old.evict)
        or any(now < was for now, was in zip(budgets(new), budgets(old), strict=True))
        or new.limits.min_free not in (None, old.limits.min_free)
    )
