"""Joins a run's checkpoints and the copies in its mirror into the saves that the mirror's rules judge."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from ckptd.model.copies import Copy, Lineage, Listed, MirrorState, below, contents_of, shared_ids
from ckptd.model.run import Checkpoint, Series
from ckptd.model.scores import Packed, packed, unpacked
from ckptd.policy.evaluations import scores
from ckptd.policy.evaluations.commands import Commands
from ckptd.policy.health import CheckedSeries
from ckptd.policy.ranking import needs_evaluate
from ckptd.policy.resuming import saves_ahead
from ckptd.policy.retention import protections
from ckptd.policy.situation import Situation

_LATEST = 3


class Save(Struct, frozen=True, kw_only=True):
    """A checkpoint that is in the run, in the mirror, or in both."""

    # What its manifest should say now.
    record: Copy
    # The healthy checkpoint in the run, and its sound copy.
    local: Checkpoint | None = None
    stored: Copy | None = None
    # No worker has read its weights yet, or its optimizer state.
    is_unverified: bool = False
    is_optimizer_unverified: bool = False

    @property
    def needs_upload(self) -> bool:
        return self.stored is None or self.stored.contents != self.record.contents


def state_of(situation: Situation, to: str) -> MirrorState:
    """What is known of the run's prefix. Its lineage has no name if the next job must choose a new one."""
    context, location = situation.context, below(to, situation.context.relative)
    facts, state = context.facts, context.facts.mirror
    if state is None or state.emptied_at != facts.emptied_at:
        return MirrorState(location=location, lineage=Lineage(""), is_current=False)
    if state.location != location:
        state = replace(state, location=location, listed=(), problems=(), checked_at=0.0, is_current=False)
    if state.inode != facts.inode:
        # The run was copied or moved, and only a worker can tell which.
        return replace(state, lineage=Lineage(""), is_current=False)
    own, fetched = state.lineage, context.fetched.ancestors if context.fetched else {}
    if not fetched.keys().isdisjoint((own.run, *own.ancestors)):
        # The run has gone on elsewhere, and a fetch has brought it back.
        later = {run: at for run, at in fetched.items() if run != own.run and at > own.ancestors.get(run, 0)}
        if later:
            return replace(state, lineage=Lineage(own.run, own.ancestors | later), is_current=False)
    return state


def sound_copies(own: Sequence[Listed], kind: str) -> dict[str, Copy]:
    """By identity. Of two copies of the same thing, the later counts."""
    copies = (each.copy for each in own if each.copy.kind == kind and not each.damage)
    return {each.identity: each for each in sorted(copies, key=lambda each: each.created)}


def saves_of(situation: Situation, state: MirrorState, own: Sequence[Listed]) -> dict[str, Save]:
    """By identity. A checkpoint that has been damaged since its upload is judged as its copy."""
    run, context = situation.run, situation.context
    stored = {key: each for key, each in sound_copies(own, "checkpoint").items() if not each.unnumbered}
    shared = shared_ids(state.lineage, (each.copy for each in state.listed))
    saves = {each.record.identity: each for each in _local_saves(situation, stored)}
    diverged = {each.identity for checked in situation.series for each in checked.diverged}
    for identity, copy in stored.items():
        if identity not in saves:
            history = run.histories.get(copy.series)
            leaving = (
                each for each in (history.rewinds if history else ()) if each.leaves(copy.step, copy.time)
            )
            record = replace(
                copy,
                superseded_at=copy.superseded_at or next((each.time for each in leaving), 0.0),
                resumable=copy.resumable and identity not in diverged,
            )
            saves[identity] = Save(record=record, stored=copy)
    present = {each.identity for each in run.checkpoints}
    # Unrelated weights show a new training also where its steps go on from the last one's.
    begun_at = {each.series.key: each.series.unbroken_from or 0 for each in situation.current}
    for identity, save in saves.items():
        record = save.record
        if not record.superseded_at and record.step < begun_at.get(record.series, 0):
            record = replace(record, superseded_at=float(begun_at[record.series]))
        if is_shared := save.stored is not None and save.stored.id in shared and not save.needs_upload:
            # The other run has its own scores and rewinds, and the two must not take turns at rewriting them.
            record = save.stored or record
        pinned_by = record.pinned_by
        if record.name in context.pins and identity in present and not (is_shared and pinned_by):
            pinned_by = state.lineage.run or "this run"
        elif record.name not in context.pins and pinned_by == state.lineage.run:
            pinned_by = ""
        saves[identity] = replace(save, record=replace(record, pinned_by=pinned_by))
    return saves


def needs_of(situation: Situation, save: Checkpoint) -> dict[str, str]:
    needed = protections.needed_to_resume(situation.series)
    return {each.identity: each.name for each in needed if each is not save and each.time <= save.time}


def _local_saves(situation: Situation, stored: dict[str, Copy]) -> Iterator[Save]:
    run, slimmed = situation.run, set(situation.context.facts.slimmed)
    keys_by_step, present = defaultdict(set), {each.identity for each in run.checkpoints}
    for checked in situation.series:
        for each in checked.usable:
            keys_by_step[checked.series.superseded, each.step].add(checked.series.key)
    ahead = saves_ahead(situation.series)
    evaluated_by = Commands(run, situation.context, situation.policy).hash
    goes_by_evaluate = any(needs_evaluate(run.checkpoints, each) for each in situation.policy.wanted_metrics)
    for checked in situation.series:
        series = checked.series
        for each in checked.usable:
            copy, sighting = stored.get(each.identity), run.sightings.get(each.name)
            # Only the latest saves are resumed from, and what the run needs now is what the newest names.
            is_judged = each is checked.usable[-1] or (not copy and each in checked.usable[-_LATEST:])
            record = Copy(
                kind="checkpoint",
                name=each.name,
                size=each.size,
                time=each.time,
                identity=each.identity,
                contents=contents_of(each),
                step=each.step,
                scores=trainers_scores(copy) | packed(each.metrics),
                evaluated=packed(each.evaluated),
                only_evaluated=tuple(each.only_evaluated),
                evaluated_by=evaluated_by if each.evaluated else "",
                goes_by_evaluate=goes_by_evaluate,
                series=series.key,
                label=series.label,
                partners=tuple(sorted(keys_by_step[series.superseded, each.step] - {series.key})),
                is_ahead=each in ahead,
                resumable=checked.may_resume(each) and each.identity not in slimmed,
                # A series of another model has no rewind's time, and any fixed one keeps it apart.
                superseded_at=(sighting.superseded_at if sighting else 0.0) or float(series.superseded),
                pinned_by=copy.pinned_by if copy else "",
                counters=each.counters,
                has_optimizer=each.has_optimizer,
                needs=needs_of(situation, each) if is_judged else copy.needs if copy else {},
            )
            # Only a save that has gained files is sent again. One that has lost some keeps its fuller copy.
            if copy and (copy.contents == record.contents or each.size <= copy.size):
                record = replace(
                    copy,
                    scores=record.scores,
                    evaluated=record.evaluated,
                    only_evaluated=record.only_evaluated,
                    evaluated_by=record.evaluated_by,
                    goes_by_evaluate=record.goes_by_evaluate,
                    superseded_at=record.superseded_at,
                    counters=record.counters,
                    has_optimizer=copy.has_optimizer or record.has_optimizer,
                    # A node that was fetched to may lack a save that this one still names.
                    needs={key: name for key, name in copy.needs.items() if key not in present}
                    | record.needs,
                    partners=tuple(sorted({*copy.partners, *record.partners})),
                    is_ahead=record.is_ahead,
                )
            yield Save(
                record=record,
                local=each,
                stored=copy,
                is_unverified=not copy and each.name in checked.unverified,
                is_optimizer_unverified=not copy and each.name in checked.optimizer_unverified,
            )


def series_of(saves: Sequence[Save]) -> list[CheckedSeries]:
    """In the form that the rules take. Names repeat over a run's life, so each goes by its identity."""
    groups = defaultdict(list)
    for save in sorted(saves, key=lambda each: (each.record.step, each.record.time, each.record.identity)):
        groups[save.record.series, save.record.superseded_at].append(save)
    series = []
    for (key, superseded_at), group in groups.items():
        checkpoints = tuple(map(partial(_as_checkpoint, latest_scale(each.record for each in group)), group))
        series.append(
            CheckedSeries(
                series=Series(key=key, label="", checkpoints=checkpoints, superseded=bool(superseded_at)),
                since_rewind="",
                usable=checkpoints,
                diverged=(),
                damaged={},
                unverified=frozenset(each.record.identity for each in group if each.is_unverified),
                optimizer_unverified=frozenset(
                    each.record.identity for each in group if each.is_optimizer_unverified
                ),
                cannot_resume={},
                baseline=(),
            )
        )
    return series


def _as_checkpoint(evaluated_by: str, save: Save) -> Checkpoint:
    record, name = save.record, save.record.identity
    base = save.local or Checkpoint(
        name=name,
        path=name,
        source=name,
        members=(),
        files=(),
        step=record.step,
        time=record.time,
        identity=name,
        stamp="",
    )
    return with_scores_of(
        replace(base, name=name, path=name, resumable=record.resumable), record, evaluated_by
    )


def trainers_scores(copy: Copy | None) -> Packed:
    return (
        {name: each for name, each in copy.scores.items() if name not in copy.only_evaluated} if copy else {}
    )


def latest_scale(copies: Iterable[Copy]) -> str:
    """The commands that scored the newest save which any has scored."""
    scored = (each for each in copies if each.evaluated_by and each.kind == "checkpoint")
    return max(((each.time, each.evaluated_by) for each in scored), default=(0, ""))[1]


def with_scores_of(checkpoint: Checkpoint, copy: Copy, evaluated_by: str) -> Checkpoint:
    """What other commands than these said of it does not count."""
    checkpoint = replace(
        checkpoint,
        metrics=unpacked(trainers_scores(copy)),
        evaluated={},
        only_evaluated={},
        goes_by_evaluate=copy.goes_by_evaluate,
    )
    return scores.scored(checkpoint, unpacked(copy.evaluated) if copy.evaluated_by == evaluated_by else {})
