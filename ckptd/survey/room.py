"""The limits that the runs of a watch share: its budget, and each disk that they are on."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ckptd.config.policy import Watch
from ckptd.model.context import Pressure
from ckptd.policy.space import limits
from ckptd.survey.survey import Survey


def claims_of(surveys: Iterable[Survey]) -> Counter[int]:
    """By device: the room that other watches must leave for these runs."""
    claims: Counter[int] = Counter()
    for survey in surveys:
        if survey.room and survey.demand.claimed:
            claims[survey.room.device] += survey.demand.claimed
    return claims


def pressures_of(
    watch: Watch, surveys: Sequence[Survey], elsewhere: Mapping[int, int]
) -> dict[Path, Pressure]:
    """`elsewhere` is the `claims_of` all other watches."""
    by_device = defaultdict(list)
    for survey in surveys:
        if survey.room:
            by_device[survey.room.device].append(survey)
    shared = []
    for device, sharing in by_device.items():
        if room := max(sharing, key=lambda each: each.taken_at).room:
            demands = [each.demand for each in sharing]
            shared.append(limits.disk_limit(watch, demands, room.free, room.total, elsewhere.get(device, 0)))
    # The exact use takes a look at every file, so it is worked out only near the budget.
    if watch.budget and watch.budget < sum(each.demand.plan.used + each.demand.wanted for each in surveys):
        shared.append(limits.budget_limit(watch.budget, [each.demand for each in surveys]))
    found: dict[Path, Pressure] = {}
    for limit in shared:
        for run, pressure in limits.pressures(limit).items():
            found[run] = found.get(run, Pressure()) | pressure
    return found
