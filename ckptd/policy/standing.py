"""What a run tells its sweep: whether it has ended, whether anything is in doubt, and its best models."""

import math
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from ckptd.model.metric import Metric
from ckptd.model.plan import Decision
from ckptd.model.run import Checkpoint, File, Run, State
from ckptd.model.stored import Facts
from ckptd.model.sweep import Standing, Swept
from ckptd.policy import evaluations, protections, space
from ckptd.policy.averages import Planned
from ckptd.policy.best_models import best_models
from ckptd.policy.commands import Commands
from ckptd.policy.situation import Situation

# For this long after its last save, a trainer may still load its best checkpoint, test it and log that.
FINISHING = 600.0


def newest_save(run: Run) -> float:
    return max((each.time for each in (*run.checkpoints, *run.loose)), default=0.0)


def swept_record(run: Run, facts: Facts) -> Swept | None:
    """None if the run has saved since."""
    return facts.swept if facts.swept and newest_save(run) <= facts.swept.newest else None


def is_marked(run: Run) -> bool:
    return run.marker_time is not None and run.marker_time >= newest_save(run)


def standing_of(
    situation: Situation, decisions: Sequence[Decision], averages: Sequence[Planned]
) -> Standing | None:
    """`decisions` are those of the run's own rules. None where the policy has no sweep."""
    run, context, sweep = situation.run, situation.context, situation.policy.sweep
    if sweep is None or (metric := situation.policy.sweep_metric) is None:
        return None
    swept = swept_record(run, context.facts)
    ended_at, not_ended, live_until = _ending(situation, swept)
    staying = {each.checkpoint.name for each in decisions if not each.remove}
    usable = [each for one in situation.series for each in one.usable if each.name in staying]
    command = Commands(run, context, situation.policy).source_of(metric)
    best = best_models(run, usable, context.outputs, command, metric)
    paths = {each.path for each in best.models}
    chosen = [each for each in usable if each.path in paths]
    unverified = {name for one in situation.series for name in one.unverified}
    scores_due_at = max(ended_at or newest_save(run), run.logs_changed_at) + situation.keep.unscored_for
    # A run that has been swept makes nothing more, so nothing is worth waiting for.
    pending = "" if swept else _pending(situation, metric, averages, situation.now < scores_due_at)
    times = [live_until, scores_due_at if pending else 0.0, newest_save(run) + FINISHING]
    return Standing(
        metric=metric,
        keep_runs=sweep.keep_runs,
        newest=newest_save(run),
        ended_at=ended_at,
        not_ended=not_ended,
        doubt=_trouble(situation) or pending,
        spared=_spared(situation),
        best=best,
        files={each.path: _located(run, each.files) for each in chosen}
        | {each.path: context.outputs[Path(each.path)].files for each in best.models if each.is_average},
        unverified=frozenset(each.path for each in chosen if each.name in unverified),
        is_provisional=any(each.waits_for for each in decisions),
        was_swept=swept is not None,
        wake_at=min((at for at in times if at > situation.now), default=None),
    )


def _located(run: Run, files: Sequence[File]) -> tuple[File, ...]:
    return tuple(replace(file, path=str(run.locate(file.path))) for file in files)


def _ending(situation: Situation, swept: Swept | None) -> tuple[float | None, str, float]:
    """When the run ended, or else why it has not, and until when its logs alone keep it live."""
    run, marker = situation.run, situation.policy.done.marker
    if is_marked(run) and run.marker_time is not None:
        at = run.marker_time
    elif run.ending.is_recorded or (swept and swept.is_recorded):
        at = swept.newest if swept else newest_save(run)
    elif run.marker_time is not None:
        return None, f"it has saved since {marker} was written, so it has not ended", 0.0
    else:
        lacking = f"there is no {marker}" if marker else "done.marker is not set"
        return None, f"it has not ended: {lacking}, and its trainer has recorded no end", 0.0
    if at <= situation.context.facts.copied_at:
        return None, f"it is a copy, which may be about to train on: touch {marker or 'a done.marker'}", 0.0
    # A job that resumes the run logs long before it saves.
    if (logged_at := run.ending.logged_at) > at + FINISHING:
        live_until = space.live_until(run) - situation.newest + logged_at
        if situation.now < live_until:
            return None, "its log has grown since it ended, so it may have been resumed", live_until
    return at, "", 0.0


def _trouble(situation: Situation) -> str:
    run = situation.run
    for each in (*run.checkpoints, *run.loose):
        if each.state is not State.COMPLETE:
            return f"{each.name} is {each.state}"
    return run.doubt or next((f"{name} is damaged" for one in situation.series for name in one.damaged), "")


def _spared(situation: Situation) -> str:
    if situation.context.evict_only:
        return "a ckptd.toml excludes it"
    return next((f"it is the {need}" for need in situation.run.ending.run_needs), "")


def unscored(situation: Situation, metric: Metric) -> list[Checkpoint]:
    """Those whose score may still come, by the same rule as under `best_by`."""
    before = situation.now - situation.keep.unscored_for
    given_up_before = before if situation.run.logs_changed_at < before else -math.inf
    return [
        each for one in situation.series for each, _ in protections.unscored(one, metric, given_up_before)
    ]


def _pending(situation: Situation, metric: Metric, averages: Sequence[Planned], is_recent: bool) -> str:
    """What may yet give the run a better model."""
    if is_recent and any(metric.ranks(each.metrics) for each in situation.run.checkpoints):
        for each in unscored(situation, metric):
            if metric.score(each.metrics) is None:
                return f"{each.name} has no {metric.name} yet"
    if situation.policy.evaluate is None:
        return ""
    for checked in situation.series:
        for each in evaluations.unevaluated(situation, checked):
            return f"evaluate has not scored {each.name} yet"
    for planned in averages:
        is_unscored = any(evaluations.of_averages(situation, [planned]))
        if planned.job or planned.unverified or planned.wake_at or is_unscored:
            return f"its average {planned.plan.name} has not been made and scored yet"
    return ""
