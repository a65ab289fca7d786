"""What a scan adds to the facts of its run."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from ckptd.config.policy import Policy
from ckptd.discovery.timeline.identity import earlier_training_ended_at
from ckptd.discovery.timeline.stamps import shared_stamps
from ckptd.model.errors import CkptdError
from ckptd.model.layout import is_state
from ckptd.model.rotation import Rotation
from ckptd.model.run import Checkpoint, Run, State
from ckptd.model.stored import EvaluatedBy, Facts, TrashEntry
from ckptd.policy.activity import activity_of
from ckptd.policy.averages.planning import evaluator_of
from ckptd.policy.retention import rotation
from ckptd.store import (
    placeholders,
    removal,
    state,
)
from ckptd.store.files.run_directory import RunDirectory
from ckptd.survey.succession import recorded_policy
from ckptd.system import clock


def after_scan(
    directory: RunDirectory,
    facts: Facts,
    run: Run,
    entries: Sequence[TrashEntry],
    policy: Policy,
    *,
    stricter: bool,
) -> Facts:
    """`entries` are those of the trash. `stricter`: this policy may remove what the one on record keeps."""
    inode = state.inode(directory)
    is_copy = facts.inode not in (0, inode) and _has_no_new_save(facts, run)
    is_first_pass = (stricter and facts.sightings) or _has_new_series(facts, run)
    ended_at = earlier_training_ended_at(run, facts)
    is_new = ended_at is not None or (bool(run.histories) and not facts.histories)
    return replace(
        _updated(facts, run, entries),
        inode=inode,
        rotations=_rotations(directory, facts, run, entries, policy),
        copied_at=time.time() if is_copy else facts.copied_at,
        first_pass_at=time.time() if is_first_pass else facts.first_pass_at,
        emptied_at=ended_at or facts.emptied_at,
        found_at=time.time() if is_new else facts.found_at,
        evaluated_by=facts.evaluated_by or _first_evaluator(directory, facts, policy),
    )


# Of a run's oldest and newest checkpoints, this many each are remembered to know the run again by.
_KNOWN_AT_EACH_END = 3


def _rotations(
    directory: RunDirectory, facts: Facts, run: Run, entries: Sequence[TrashEntry], policy: Policy
) -> dict[str, Rotation]:
    now = clock.now()
    if not (facts.rotations or policy.rotates or now < activity_of(run, policy, now).live_until):
        return {}
    present: dict[str, list[Checkpoint]] = {key: [] for key in facts.rotations}
    for series in run.series:
        present.setdefault(series.key, []).extend(
            each for each in series.checkpoints if not is_state(each.path)
        )
    if run.tolerates_missing and not policy.rotates:
        return dict.fromkeys(present, Rotation())
    # The facts lose a checkpoint's sighting when ckptd removes it, unless a crash comes first.
    removed = {each.sighting.identity for each in entries if each.sighting and not each.slimmed}
    seen = {name for name, each in facts.sightings.items() if each.identity not in removed}
    return {
        key: rotation.follow(
            facts.rotations.get(key),
            checkpoints,
            seen,
            partial(placeholders.is_placeholder, directory),
            metric=next(iter(policy.wanted_metrics), None),
            rotates=policy.rotates,
            now=now,
        )
        for key, checkpoints in present.items()
    }


def _has_no_new_save(facts: Facts, run: Run) -> bool:
    known = {each.identity for each in facts.sightings.values()}
    return all(each.identity in known for each in run.checkpoints)


def _has_new_series(facts: Facts, run: Run) -> bool:
    """Whether a series already has several saves when ckptd first sees it, which makes this a first pass."""
    return any(
        len(series.checkpoints) > 1
        and (
            facts.sightings.keys().isdisjoint(each.name for each in series.checkpoints)
            # Files that were each a series of their own have become one.
            or series.key not in facts.histories
        )
        for series in run.series
    )


def _updated(facts: Facts, run: Run, entries: Sequence[TrashEntry]) -> Facts:
    """Take in a scan, and forget what was known of checkpoints that are gone."""
    checkpoints = run.checkpoints
    stamps = {stamp for sighting in run.sightings.values() for stamp in sighting.stamps}
    stamps |= {checkpoint.stamp for checkpoint in (*checkpoints, *run.unnumbered)}
    stamps -= shared_stamps(facts.sightings, run.sightings)
    vanished = facts.sightings.keys() - run.sightings.keys() - {entry.name for entry in entries}
    slimmed = {
        *facts.slimmed,
        *(each.sighting.identity for each in entries if each.slimmed and each.sighting),
    }
    own = [each for each in checkpoints if each.state is State.COMPLETE and not is_state(each.path)]
    known = [*own[:_KNOWN_AT_EACH_END], *own[_KNOWN_AT_EACH_END:][-_KNOWN_AT_EACH_END:], *run.unnumbered[:1]]
    return replace(
        facts,
        known_files=tuple(file for each in known for file in each.files[:1]) or facts.known_files,
        slimmed=tuple(
            each.identity for each in checkpoints if each.identity in slimmed and not each.has_optimizer
        ),
        sightings=run.sightings,
        histories=run.histories,
        health={stamp: health for stamp, health in facts.health.items() if stamp in stamps},
        archived={
            each.identity: path
            for each in checkpoints
            if (path := facts.archived.get(each.identity)) and removal.is_archived(each, path)
        },
        rotated=facts.rotated or bool(vanished) or any(each.held_only for each in checkpoints),
    )


def _first_evaluator(directory: RunDirectory, facts: Facts, policy: Policy) -> EvaluatedBy | None:
    """The command behind results that an earlier release stored in the facts without it."""
    if not facts.evaluations:
        return None
    with suppress(CkptdError, OSError):
        if policy.evaluate is None and (owner := state.read_owner(directory)):
            policy = recorded_policy(owner, directory.path)
    evaluator = evaluator_of(policy)
    return EvaluatedBy(evaluator.command, evaluator.metric) if evaluator else None
