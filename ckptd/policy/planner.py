"""The one function that decides: (run, context, policy, now) gives a plan."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from ckptd.config.policy import Keep, Policy
from ckptd.model.context import Context
from ckptd.model.jobs import AnyJob
from ckptd.model.plan import AveragePlan, AverageState, Decision, Plan
from ckptd.model.run import Run, State
from ckptd.model.text import size_text
from ckptd.policy import jobs as due
from ckptd.policy import protections, retention, space, warnings
from ckptd.policy.averages import Planned, evaluator_of, plan_average
from ckptd.policy.health import CheckedSeries, checked_series, ranked


def plan(run: Run, context: Context, policy: Policy, now: float) -> Plan:
    run = due.with_evaluations(run, context, evaluator_of(policy))
    # A diverged checkpoint that was folded in could never be taken out again.
    folds = any(average.running for average in policy.average or ())
    level = "weights" if folds and policy.verify == "structure" else policy.verify
    all_series = [
        checked_series(run, series, context.facts, level) for series in run.series if series.checkpoints
    ]

    newest, done, idle_at = _progress(run, policy, now)
    averages = _averages(run, all_series, context, policy, now, done)
    unevaluated = [due.unevaluated(checked, context, policy) for checked in all_series]
    settled = all(each.settled for each in averages) and not any(unevaluated)
    frozen = done and not run.doubt and (settled or context.facts.done_at == newest)
    keep = policy.keep_when_done if frozen else policy.keep
    # An average that was never made has nothing to freeze, as when one is added to a run that is done.
    live = [
        each for each in averages if not (frozen and (each.settled or each.plan.output in context.outputs))
    ]
    holding = [] if policy.average is None else live
    metrics = retention.ranking_metrics(keep, holding)

    decisions, wanted = _retention(run, all_series, keep, holding, context, policy, now)
    trash = sum(entry.frees for entry in context.trash)
    used = space.bytes_of(space.files_of(run)) + space.own_bytes(context) + trash
    decisions, over_budget = _evict(all_series, decisions, keep, context, policy, used - trash, wanted)
    decisions = due.await_archive(decisions, keep, context)

    if not any(each.job or each.unverified for each in live):
        decisions = _mark_slim(all_series, decisions, keep, context, wanted)
    wanted |= {checkpoint.name for each in live for checkpoint in each.unverified}
    wanted |= {checkpoint.name for each in unevaluated for checkpoint in each}
    jobs: list[AnyJob] = [*due.capture(run, context, policy)]
    for checked, unscored in zip(all_series, unevaluated, strict=True):
        jobs += due.verify(run, checked, wanted, context, policy)
        jobs += due.evaluate(run, checked, unscored, policy)
    jobs += [each.job for each in live if each.job]
    jobs += [*due.archive(run, decisions, keep, context), *due.slim(run, decisions, policy)]

    failed = context.facts.failures
    failures = {job.label: failed[job.label] for job in jobs if job.label in failed}
    reserve = 0 if done else space.SAVES_RESERVED * space.one_save(run)
    freeable = space.freed_by(each.checkpoint for each in decisions if each.remove)
    rooms = [] if context.pressure.room is None else [context.pressure.room]
    rooms += [keep.budget - used + trash] if keep.budget else []
    jobs, missing, retry_at = _admitted(
        [] if run.doubt else jobs, context, min(rooms, default=None), reserve, now
    )

    earlier = context.facts.diverged_at
    onsets = {
        each.series.key: each.onset(earlier.get(each.series.key))
        for each in all_series
        if not each.series.superseded
    }
    diverged_at = {key: onset.step for key, onset in onsets.items() if onset}
    main = next(iter(policy.wanted_metrics), None)
    releases = (
        each.time + keep.unscored_for
        for checked in all_series
        for metric in metrics
        for each in protections.passed_over(checked, metric)
    )
    times = [
        idle_at,
        *retry_at,
        *releases,
        *(each.wake_at for each in live),
        *(e.expires for e in context.trash),
    ]
    inputs = {
        each.name for planned in live for each in (*planned.selection.inputs, *planned.selection.upcoming)
    }
    return Plan(
        run=run,
        decisions=tuple(decisions),
        averages=tuple(_shown(each, run, context, each not in live, missing) for each in averages),
        jobs=tuple(jobs),
        warnings=(
            *([f"nothing is removed or averaged: {run.doubt}"] if run.doubt else ()),
            *run.warnings,
            *(warnings.about_divergence(key, step) for key, step in diverged_at.items()),
            *(
                text
                for checked in all_series
                for text in warnings.about_series(checked, metrics, context, policy)
            ),
            *warnings.about_rotation(run, all_series, keep, live, context, policy),
            *warnings.about_failures(failures),
            *(f"the job {label} waits for {size_text(count)} more room" for label, count in missing.items()),
            *filter(None, (over_budget, context.pressure.warning)),
        ),
        best={
            checked.series.key: order[0]
            for checked in all_series
            if main and not checked.series.superseded and (order := ranked(checked.usable, main))
        },
        diverged_at=diverged_at,
        diverged_earlier=frozenset(key for key, onset in onsets.items() if onset and not onset.certain),
        baselines={each.lineage: each.baseline for each in all_series if each.baseline is not None},
        done_at=newest if frozen else None,
        done=done,
        failures=failures,
        short_of_room=bool(missing),
        hold=tuple(
            each
            for each in (run.checkpoints if policy.hold else ())
            if each.state is State.COMPLETE and (each.name in inputs or each.name in context.pins)
        ),
        wake_at=min((time for time in times if time is not None and time >= now), default=None),
        used=used,
        trash=trash,
        freeable=freeable,
        room_wanted=reserve + sum(job.bytes for job in jobs),
        peak=space.peak(run, keep, policy.averages, [each.average for each in holding], context),
    )


def _progress(run: Run, policy: Policy, now: float) -> tuple[float, bool, float | None]:
    """The time of the newest save, whether the run is done, and when idleness would make it so."""
    checkpoints = [*run.checkpoints, *(each for each in run.loose if each.name == policy.capture)]
    if not checkpoints:
        return 0.0, False, None
    newest = max(each.time for each in checkpoints)
    idle_at = None if policy.done.idle_for is None else newest + policy.done.idle_for
    marked = run.marker_time is not None and run.marker_time >= newest
    saving = any(each.state is State.CHANGING for each in checkpoints)
    return newest, not saving and (marked or (idle_at is not None and now >= idle_at)), idle_at


def _averages(
    run: Run, all_series: Sequence[CheckedSeries], context: Context, policy: Policy, now: float, done: bool
) -> list[Planned]:
    current = [checked for checked in all_series if not checked.series.superseded]
    if policy.average is None and policy.keep.has_rule:
        kept = retention.placed(all_series, policy.keep)
        current = [
            replace(one, usable=tuple(each for each in one.usable if each.name in kept)) for one in current
        ]
    return [
        plan_average(run, checked, average, context, policy, now, done)
        for checked in current
        for average in policy.averages
    ]


def _retention(
    run: Run,
    all_series: Sequence[CheckedSeries],
    keep: Keep,
    holding: Sequence[Planned],
    context: Context,
    policy: Policy,
    now: float,
) -> tuple[list[Decision], set[str]]:
    """The decisions, and the names of the checkpoints whose health they wait for."""
    if run.doubt:
        reasons = ("removal is suspended",)
        return [
            Decision(checkpoint=each, series=checked.series.key, remove=False, reasons=reasons)
            for checked in all_series
            for each in checked.series.checkpoints
        ], set()
    metrics = retention.ranking_metrics(keep, holding)
    places = retention.placed(all_series, keep, holding)
    guards = retention.protected(all_series, keep, metrics, context, policy, now)
    kept_in_doubt: set[str] = set()
    may_go = any(each.name not in places and each.name not in guards for each in run.checkpoints)
    if may_go and any(checked.unverified for checked in all_series):
        doubted = [checked.only_verified() for checked in all_series]
        kept_in_doubt = {*retention.placed(doubted, keep, holding)}
        kept_in_doubt |= {*retention.protected(doubted, keep, metrics, context, policy, now)}
    decisions = [
        each
        for checked in all_series
        for each in retention.decide(checked, keep, places, guards, kept_in_doubt)
    ]
    # The newest is always read, so that a divergence is noticed under any policy.
    wanted = {
        checked.usable[-1].name for checked in all_series if checked.usable and not checked.series.superseded
    }
    if any(each.waits_for for each in decisions):
        wanted |= places.keys()
    return decisions, wanted


def _evict(
    all_series: Sequence[CheckedSeries],
    decisions: Sequence[Decision],
    keep: Keep,
    context: Context,
    policy: Policy,
    used: int,
    wanted: set[str],
) -> tuple[list[Decision], str]:
    """Meet the run's budget and the watch's limits. Adds to `wanted` what must be verified first."""
    evicted = dict(context.pressure.evict) if policy.evict else {}
    warning = ""
    if keep.budget:
        limit = f"the run's budget of {size_text(keep.budget)}"
        over = used - keep.budget - space.freed_by(each.checkpoint for each in decisions if each.remove)
        chosen, over = space.evictions(((None, each) for each in decisions if policy.evict), over)
        evicted |= {each.checkpoint.name: limit for _, each in chosen}
        warning = space.over_limit(limit, policy.evict) if over > 0 else ""
    if not evicted:
        return list(decisions), warning
    # Only the best and the newest are sure to stay, so they must be healthy before the others go.
    mainstays = {each.name for checked in all_series for each in checked.usable[-1:]}
    mainstays |= {
        each.name for one in all_series for metric in keep.metrics for each in ranked(one.usable, metric)[:1]
    }
    instead = tuple(each.checkpoint for each in decisions if each.checkpoint.name in mainstays)
    waits_for = "verified" if any(mainstays & checked.unverified for checked in all_series) else ""
    wanted |= mainstays
    return [
        replace(
            each, remove=True, reasons=(f"evicted to meet {limit}",), waits_for=waits_for, instead=instead
        )
        if each.worth is not None and (limit := evicted.get(each.checkpoint.name, ""))
        else each
        for each in decisions
    ], warning


def _mark_slim(
    all_series: Sequence[CheckedSeries],
    decisions: Sequence[Decision],
    keep: Keep,
    context: Context,
    wanted: set[str],
) -> list[Decision]:
    """Apply `optimizer_last`. Adds to `wanted` what must be verified first."""
    if keep.optimizer_last is None:
        return list(decisions)
    staying = {each.checkpoint.name for each in decisions if not each.remove}
    kept = [
        replace(one, usable=tuple(each for each in one.usable if each.name in staying)) for one in all_series
    ]
    spared = {each.name for each, _ in protections.newest([checked.only_verified() for checked in kept])}
    slim = {}
    for checked in kept:
        whole = due.keeps_optimizer(checked, keep)
        wanted |= {each.name for each in whole[-keep.optimizer_last :]}
        spared |= {each.name for each in whole} | {
            each.name for each, _ in protections.claimed(checked, context)
        }
        for each in checked.usable:
            if (each.optimizer_members or each.optimizer_inside) and each.name not in spared:
                slim[each.name] = tuple(whole[-keep.optimizer_last :])
    return [
        replace(each, slim=True, instead=slim[each.checkpoint.name]) if each.checkpoint.name in slim else each
        for each in decisions
    ]


def _admitted(
    jobs: Iterable[AnyJob], context: Context, room: int | None, reserve: int, now: float
) -> tuple[list[AnyJob], dict[str, int], list[float]]:
    """The jobs that may start, the bytes that others lack, and when those that failed are tried again."""
    admitted, missing, retry_at = [], {}, []
    flying = {job.key: job for job in context.in_flight}
    for job in jobs:
        failure = context.facts.failures.get(job.label)
        if job.key in flying:
            if flying[job.key].signature != job.signature:
                admitted.append(job)
        elif failure and failure.signature == job.signature and now < failure.retry_at:
            retry_at.append(failure.retry_at)
        elif job.bytes and room is not None and room < reserve + job.bytes:
            missing[job.label] = reserve + job.bytes - room
        else:
            admitted.append(job)
            reserve += job.bytes
    return admitted, missing, retry_at


def _shown(
    planned: Planned, run: Run, context: Context, frozen: bool, missing: dict[str, int]
) -> AveragePlan:
    shown, job = planned.plan, planned.job
    published = context.outputs.get(shown.output)
    if frozen:
        names = published.manifest.identities if published else ()
        inputs = tuple(each for each in run.checkpoints if each.identity in names)
        note = "the run is done" if published else "the run is done, with too few inputs"
        return replace(shown, state=AverageState.FROZEN, inputs=inputs, note=note)
    if run.doubt and not planned.settled:
        return replace(shown, state=AverageState.WAITING, note=run.doubt)
    if job and job.label in missing:
        note = f"for room: {size_text(missing[job.label])} are missing"
        return replace(shown, state=AverageState.WAITING, note=note, missing_bytes=missing[job.label])
    failure = context.facts.failures.get(job.label) if job else None
    if failure and shown.state is AverageState.DUE:
        return replace(shown, state=AverageState.FAILED, note=failure.error)
    return shown
