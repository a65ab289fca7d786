"""Which of the copies under a prefix `ckptd fetch` brings."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from msgspec.structs import replace

from ckptd.model.copies import Copy, Lineage
from ckptd.model.errors import CkptdError, UsageError
from ckptd.model.layout import AVERAGE_PREFIX, is_state
from ckptd.model.metric import AUTO, Metric, meaning_of
from ckptd.model.run import Checkpoint, stand_in
from ckptd.model.scores import unpacked
from ckptd.model.sweep import BestModels
from ckptd.model.text import listed, metrics_text
from ckptd.model.vocabulary import names_the_last
from ckptd.policy.best_models import best_of_scores, on_one_scale
from ckptd.policy.mirror.copies import latest_scale, with_scores_of
from ckptd.policy.ranking import likely_metric, ranked
from ckptd.policy.resuming import lead, save_to_resume


def runs_of(copies: Sequence[Copy]) -> list[Lineage]:
    """The runs that no other has taken over in full, the one that saved last first."""
    # A run's latest copy knows the most of its ancestors.
    lineages = {each.lineage.run: each.lineage for each in sorted(copies, key=lambda each: each.created)}
    saves = [
        each for each in copies if each.kind == "checkpoint" and (each.resumable or not each.unnumbered)
    ] or list(copies)
    saving = {each.lineage.run for each in saves}
    last_save: dict[str, float] = {}
    for copy in saves:
        run = copy.lineage.run
        if not any(lineages[other].has(copy) for other in saving - {run}):
            last_save[run] = max(copy.time, last_save.get(run, 0.0))
    # Two runs that have each gone on from the other may leave no save that is only one's.
    last_save = last_save or {
        each.lineage.run: each.time for each in sorted(saves, key=lambda each: each.time)
    }
    return [lineages[run] for run in sorted(last_save, key=lambda run: (-last_save[run], run))]


def _in_series(copies: Sequence[Copy], series: str | None) -> list[Copy]:
    saves = [each for each in copies if each.kind == "checkpoint"]
    chosen = [each for each in saves if series in (None, each.label, each.series)]
    if saves and not chosen:
        raise UsageError(
            f"there is no series {series}; there is {listed(sorted({each.label for each in saves}))}"
        )
    return chosen


def with_partners(copy: Copy, copies: Sequence[Copy]) -> list[Copy]:
    """The copy, and those that other series saved at the same step."""
    same = (
        each
        for each in copies
        if each.step == copy.step and bool(each.superseded_at) == bool(copy.superseded_at)
    )
    closest = sorted(same, key=lambda each: -abs(each.time - copy.time))
    return [copy, *{each.series: each for each in closest if each.series in copy.partners}.values()]


def newest_resumable(copies: Sequence[Copy], series: str | None) -> Copy | None:
    by_step = defaultdict(list)
    for each in copies:
        by_step[each.step].append(each)

    def is_whole(copy: Copy) -> bool:
        together = with_partners(copy, by_step[copy.step]) if copy.partners else [copy]
        return len(together) > len(copy.partners) and all(each.resumable for each in together)

    saves = _in_series(copies, series)
    latest: dict[str, Copy] = {}
    before: dict[str, Copy] = {}
    for each in sorted((each for each in saves if each.unnumbered), key=lambda each: each.time):
        # A trainer that is killed between two files of one name leaves a mix of two saves.
        is_cut_off = each.is_mixed and each.name in before and not before[each.name].is_mixed
        latest[each.name], before[each.name] = before[each.name] if is_cut_off else each, each
    saves = [each for each in saves if not each.unnumbered]
    whole = [each for each in saves if not each.is_ahead and is_whole(each)]
    candidates = [each for each in whole if not each.superseded_at] or whole
    # Steps can be compared only within one series.
    ends = {
        (each.series, each.superseded_at): each
        for each in sorted(candidates, key=lambda each: (each.step, each.time))
    }
    unnumbered = [each for each in latest.values() if each.resumable and not each.superseded_at]
    return save_to_resume(list(ends.values()), unnumbered)


def with_needs(together: Sequence[Copy], copies: Sequence[Copy]) -> list[Copy]:
    """The further copies that a resume from these may open: what they name, and the newest of the rest."""
    needs, chosen = {key for each in together for key in each.needs}, together[0]
    current = (each for each in copies if not (each.superseded_at or is_state(each.name)))
    newest = {
        each.series: each
        for each in sorted(current, key=lambda each: (0 if each.unnumbered else each.step, each.time))
    }

    def is_stale(each: Copy) -> bool:
        """A trainer would resume from another `last.ckpt` in place of the save that was chosen."""
        is_rival = each.unnumbered and names_the_last(each.name) and not chosen.unnumbered
        return is_rival and bool(lead(each.counters, chosen.counters))

    taken = {each.series for each in together}
    found = [each for each in newest.values() if each.series not in taken and not is_stale(each)]
    found += (each for each in copies if each.identity in needs and each not in together)
    return list({each.name: each for each in found}.values())


def as_spelled(metric: Metric, copies: Sequence[Copy]) -> Metric:
    """`val_loss` stands for `eval_loss` where the copies have only that."""
    names = {name for each in copies for name in each.scores}
    alike = [name for name in names if meaning_of(name) == meaning_of(metric.name)]
    return replace(metric, name=alike[0]) if len(alike) == 1 else metric


def at_step(copies: Sequence[Copy], step: int, series: str | None) -> Copy | None:
    found = (each for each in _in_series(copies, series) if each.step == step)
    return max(
        found,
        key=lambda each: (not each.unnumbered, not each.superseded_at, each.time, each.created),
        default=None,
    )


def _as_checkpoints(copies: Iterable[Copy], scale: str) -> list[Checkpoint]:
    """Each is named by its copy's ID."""
    return [
        with_scores_of(replace(stand_in(each.id), step=each.step, time=each.time), each, scale)
        for each in copies
    ]


def best_of(copies: Sequence[Copy], by: str, count: int) -> list[Copy]:
    """So many of each series, best first."""
    saves = {each.id: each for each in copies if not (each.superseded_at or each.unnumbered)}
    names = (name for each in saves.values() for name in each.scores)
    if (metric := likely_metric(names) if by == AUTO else as_spelled(Metric.parse(by), copies)) is None:
        return []
    series = dict.fromkeys(each.series for each in saves.values())
    groups = ([each for each in saves.values() if each.series == key] for key in series)
    orders = (ranked(_as_checkpoints(group, latest_scale(copies)), metric) for group in groups)
    return [saves[each.name] for order in orders for each in order[:count]]


def best_models_of(copies: Sequence[Copy], metric: Metric, *, include_averages: bool) -> BestModels:
    """For comparing runs. The path of each model is its copy's ID."""
    scale, metric = latest_scale(copies), as_spelled(metric, copies)
    averages = [
        (each.id, each.step, unpacked(each.scores))
        for each in copies
        if include_averages and each.kind == "average" and scale and each.evaluated_by == scale
    ]
    return best_of_scores(_as_checkpoints(_in_series(copies, None), scale), averages, (scale,), metric)


def best_by(copies: Sequence[Copy], metric: Metric, series: str | None) -> tuple[Copy | None, Copy | None]:
    """The best checkpoint, and the best where averages compete too."""
    saves, scale = {each.id: each for each in _in_series(copies, series)}, latest_scale(copies)
    checkpoints, metric = _as_checkpoints(saves.values(), scale), as_spelled(metric, copies)
    order = ranked(checkpoints, metric)
    if saves and not order:
        names = sorted({name for each in saves.values() for name in each.scores})
        raise CkptdError(f"no copy has a score for {metric.name}. {metrics_text(names)}")
    averages = {
        each.id: each
        for each in copies
        if each.kind == "average" and scale and each.evaluated_by == scale
        if series is None or PurePosixPath(each.name).name.startswith(f"{series}.")
    }
    outputs = ((each.id, each.step, unpacked(each.scores)) for each in averages.values())
    [best] = on_one_scale([best_of_scores(checkpoints, outputs, (scale,), metric)])
    winner = (saves | averages)[best.path] if best else None
    return saves[order[0].name] if order else None, winner


def average_named(copies: Sequence[Copy], name: str, series: str | None) -> Copy | None:
    """`name` is the average's name, or its file's."""

    def names(copy: Copy) -> set[str]:
        path = PurePosixPath(copy.name)
        stems = {path.name, path.stem, path.name.removesuffix("".join(path.suffixes[-2:]))}
        if series is not None:
            return {each.removeprefix(f"{series}.") for each in stems if each.startswith(f"{series}.")}
        return stems | {each.removeprefix(f"{label}.") for each in stems for label in labels}

    labels = {each.label for each in copies if each.label} | {AVERAGE_PREFIX}
    averages = sorted((each for each in copies if each.kind == "average"), key=lambda each: each.created)
    found = {each.name: each for each in averages if name in names(each)}
    if len(found) > 1:
        raise UsageError(f"several averages are named {name} ({listed(found)}): add --series")
    return next(iter(found.values()), None)
