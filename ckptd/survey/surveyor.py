"""One look at a run: the scan, the stored facts and the plan. It writes nothing.

`watch`, `--dry-run` and every command that reads a run go through here, so they always agree.
"""

import os
import pwd
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ckptd.config.policy import Policy, Watch
from ckptd.discovery import References, Scanner
from ckptd.discovery.layout import Exclusions
from ckptd.discovery.runs.home_rule import allows_hidden_entry
from ckptd.discovery.timeline.stamps import shared_stamps
from ckptd.model.context import Context, FailedWrite
from ckptd.model.errors import CkptdError, NewerStateError, explained
from ckptd.model.health import latest_of
from ckptd.model.jobs import AnyJob
from ckptd.model.layout import HELD, PINNED_COPIES, home_apart, is_state
from ckptd.model.rotation import Rotation
from ckptd.model.run import Checkpoint, Run, State, stand_in
from ckptd.model.stored import EvaluatedBy, Facts, Pins, TrashEntry
from ckptd.policy.activity import activity_of
from ckptd.policy.averages.planning import evaluator_of, output_directory
from ckptd.policy.evaluations.commands import with_records
from ckptd.policy.retention import rotation
from ckptd.store import (
    fetching,
    homes,
    journal,
    pin_copies,
    pins,
    placeholders,
    removal,
    state,
    trash,
    verified,
)
from ckptd.store.averages import accumulators, outputs
from ckptd.store.evaluations import EvaluationReader
from ckptd.store.files.directory import Directory
from ckptd.store.files.run_directory import RunDirectory
from ckptd.survey.succession import recorded_policy
from ckptd.survey.survey import Survey
from ckptd.system import clock
from ckptd.system.room import Room, room_of

# Of a run's oldest and newest checkpoints, this many each are remembered to know the run again by.
_KNOWN_AT_EACH_END = 3


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"


def foreign(directory: Directory, watch: Watch) -> str:
    """Why the run is not this user's to change, if so."""
    owner = directory.owner.st_uid
    if owner == os.geteuid() or watch.other_users:
        return ""
    return f"it belongs to {user_name(owner)}; set other_users = true in the watch to act on it"


def wants_home_beside(run: Run, policy: Policy) -> bool:
    return policy.home == "beside" if policy.home else run.takes_no_entries


def home_for(run: Run, policy: Policy) -> Path:
    beside = wants_home_beside(run, policy)
    return homes.proposed(run.path, beside=beside, allows_hidden_entry=lambda: allows_hidden_entry(run))


class Surveyor:
    """Looks at one run again and again, with the caches that make that cheap."""

    def __init__(
        self,
        path: Path,
        root: Path,
        relative: Path,
        remote: bool,
        references_of: Callable[[Path], References] | None,
        read_logs: bool = True,
        explains: bool = False,
    ) -> None:
        """`references_of` gives what the runs of a root share. Only a plan of removals needs it."""
        self._references_of = references_of
        self._references_seen: object = None
        # The directory below which references matter to the plan.
        self._referred = path
        self.path = path
        self.root = root
        self.relative = relative
        self.remote = remote
        self._read_logs, self._explains = read_logs, explains
        self.scanner: Scanner | None = None
        # Until it `has_home`, `home` is where one would be made, or the one that it had under another name.
        self.home, self.has_home = path, False
        # A directory that holds nothing of ckptd's business gets no home.
        self.holds_saves = False
        self._left_behind: Path | None = None
        # The run is gone, and has not merely been renamed.
        self._is_deleted = False
        # The scan that `find_home` made of a run with no state, which the next look can use.
        self._first_scan: tuple[Policy, Run] | None = None
        self.facts = state.StoredFacts()
        self._journal, self._journal_is_damaged = journal.Appended(journal.JOURNAL), False
        self._evaluations = EvaluationReader()
        self._trash: dict[str, TrashEntry] = {}
        self._last: Survey | None = None

    def open(self) -> RunDirectory:
        return RunDirectory(self.path, self.home, self.root)

    def _new_scanner(self, cache: object) -> Scanner:
        references = self._references_of(self.root) if self._references_of else None
        return Scanner(self.path, self.root, cache, references, explains=self._explains)

    def has_new_references(self) -> bool:
        """Whether a symlink or an adapter has come to refer to the run since the last look."""
        references = self.scanner.references if self.scanner else None
        if references is None:
            return False
        references.refresh()
        return references.into(self._referred) != self._references_seen

    def find_home(self, policy: Policy, finder: homes.HomeFinder, renamed: Collection[Path] = ()) -> None:
        """Set `home` to the one that the run has, or else to the one that it would be given."""
        if home := finder.named_home(self.path):
            self.home, self.has_home, self._left_behind = (
                home,
                homes.is_in_place(self.path, home),
                None,
            )
            self.holds_saves = True
            self._is_deleted = not os.path.lexists(self.path) and finder.run_of(home) == self.path
            return
        self.scanner = self.scanner or self._new_scanner(None)
        run = self.scanner.scan(policy, {}, remote=self.remote, read_logs=self._read_logs, renamed=renamed)
        self._first_scan = policy, run
        # The search looks at every other home, so a run that stays without one makes it only once.
        if run.checkpoints and self._left_behind != self.path:
            self._left_behind = finder.home_left_behind(self.path) or self.path
        self.home, self.has_home = self.path, False
        self.holds_saves = bool(run.checkpoints) or any(each.name == policy.capture for each in run.loose)
        if self._left_behind not in (None, self.path):
            self.home = self._left_behind or self.path
        elif run.checkpoints or run.loose:
            self.home = home_for(run, policy)

    def look(
        self,
        directory: RunDirectory,
        policy: Policy,
        *,
        stricter: bool = False,
        owed_archive: str = "",
        in_flight: Sequence[AnyJob] = (),
        renamed: Collection[Path] = (),
        failed_write: FailedWrite | None = None,
        doubt: str = "",
    ) -> Survey:
        """`stricter`: this policy may remove what the one on record keeps."""
        warnings: list[str] = []
        try:
            if not self.facts.owned:
                self.facts.load(directory)
            context, pinned, unreadable = self._stored(directory, policy), pins.read(directory), ""
            warnings += self._about_records(directory, context)
        except (CkptdError, PermissionError) as error:
            # Unknown pins or scores might be all that holds a checkpoint.
            context, pinned, unreadable = Context(relative=self.relative), Pins(), explained(error)
        if self.scanner is None:
            self.scanner = self._new_scanner(state.read_cache(directory))
        facts, inode = self.facts.current, state.inode(directory)
        first, self._first_scan = self._first_scan, None
        fetched = context.fetched
        while True:
            if first and first[0] is policy and not (facts.sightings or pinned.pins or fetched):
                run = replace(first[1], home=self.home)
                break
            restored = {
                name: sighting for name, sighting in pinned.pins.items() if sighting and sighting.stamps
            }
            run = self.scanner.scan(
                policy,
                fetching.with_sightings(restored | facts.sightings, fetched),
                facts.histories,
                home=self.home,
                copied=facts.inode not in (0, inode),
                damaged={stamp for stamp, each in facts.health.items() if each.damage},
                remote=self.remote,
                read_logs=self._read_logs,
                renamed=renamed,
            )
            # A restore during the scan brings a checkpoint whose sighting is in its pin.
            if unreadable or (latest := pins.read(directory)) == pinned:
                break
            pinned = latest
        if (run.series or policy.sweep or directory.is_gone) and self.scanner.references:
            # A sweep also asks what refers to the run as a whole, and to a home beside it.
            self._referred = self.path.parent.parent if policy.sweep else self.path
            self._references_seen = self.scanner.references.into(self._referred)
        if policy.sweep and not unreadable:
            from ckptd.survey.sweeps import made_in

            context = replace(context, made=tuple(made_in(directory, context, self.scanner.references)))
        if not (run.doubt or unreadable or directory.is_gone):
            rotations = _rotations(directory, facts, run, context.trash, policy)
            self.facts.current = replace(
                _updated(facts, run, context.trash), inode=inode, rotations=rotations
            )
            if facts.inode not in (0, inode) and _has_no_new_save(facts, run):
                self.facts.update(copied_at=time.time())
            if (evaluated_by := _evaluated_by(directory, policy, facts)) != facts.evaluated_by:
                self.facts.update(evaluated_by=evaluated_by)
            if (stricter and facts.sightings) or _has_new_series(facts, run):
                self.facts.update(first_pass_at=time.time())
        reread = verified.by_stamp(context.verified, (*run.checkpoints, *run.loose))
        if directory.is_gone and self._is_deleted:
            context = replace(context, held_for_nothing=tuple(_held(directory)))
        context = replace(
            context,
            facts=replace(self.facts.current, health=latest_of(self.facts.current.health, reread)),
            pins=frozenset(pinned.pins),
            pinned_at={
                name: pinned.pinned_at.get(name, 0.0) for name in pinned.pins if not pinned.is_restored(name)
            },
            in_flight=tuple(in_flight),
            failed_write=failed_write,
            evict_only=self._evict_only(run, policy),
            owed_archive=owed_archive,
            no_trash=homes.why_no_trash(self.path, self.home, wanted_inside=policy.home == "inside"),
        )
        context = with_records(run, context, policy, context.evaluations)
        if owed_archive:
            warnings.append(
                "nothing is removed, since the policy that this one took over from copied checkpoints to "
                f"{owed_archive} first: set archive_to, or to do without, "
                f"delete {directory.locate(state.OWNER)}"
            )
        run = replace(
            run,
            doubt=unreadable or doubt or run.doubt,
            warnings=(*run.warnings, *warnings, *self._about_home(directory, policy, context)),
        )
        self._last = Survey(run, context, policy, self.room(directory), self._last)
        return self._last

    def room(self, directory: RunDirectory) -> Room | None:
        """On the file system that ckptd writes to for this run."""
        is_apart = self.has_home and self.home == home_apart(self.path)
        return room_of((directory.home() if is_apart else directory).fd, directory.owner)

    def _evict_only(self, run: Run, policy: Policy) -> frozenset[str]:
        if not policy.limits.evict_only:
            return frozenset()
        local = policy.model_copy(update={"exclude": policy.limits.evict_only})
        excludes = Exclusions(self.root, self.path, local).excludes
        return frozenset(
            each.name for each in run.checkpoints if any(excludes(file.path) for file in each.files)
        )

    def _about_records(self, directory: RunDirectory, context: Context) -> Iterator[str]:
        for place, entries in ((trash.TRASH, context.trash), (PINNED_COPIES, context.pin_copies)):
            yield from (
                trash.warning_about(self.path, self.home, place, each) for each in entries if each.problem
            )
        if self._read_logs:
            found = journal.parse(self._journal.read(directory, afresh=self._journal_is_damaged)[0])
            self._journal_is_damaged = bool(found.damaged)
            if found.is_newer:
                raise NewerStateError(
                    f"{directory.locate(journal.JOURNAL)} was written by a newer ckptd: upgrade this one"
                )
            yield from found.warnings(directory)

    def _about_home(self, directory: RunDirectory, policy: Policy, context: Context) -> Iterator[str]:
        if directory.is_gone and (context.outputs or context.pin_copies or context.trash):
            yield f"the run is gone. Its averages, pins and trash are in {self.home}, which you may delete"
        elif (
            policy.home
            and not context.no_trash
            and (self.home == self.path) != (policy.home == "inside")
            and directory.status(homes.RECORD)
        ):
            yield f'home = "{policy.home}" applies to new runs: this one keeps its home, {self.home}'

    def _stored(self, directory: RunDirectory, policy: Policy) -> Context:
        entries = trash.entries(directory, self._trash)
        self._trash = {entry.id: entry for entry in entries if not entry.problem}
        places = [output_directory(self.home, self.relative, name) for name in policy.output_dirs]
        return Context(
            outputs=outputs.read(directory, places, with_files=policy.sweep is not None),
            accumulators=accumulators.read(directory),
            accumulator_bytes=accumulators.size(directory),
            evaluations=self._evaluations.read(directory),
            trash=tuple(entries),
            pin_copies=tuple(pin_copies.copies(directory)),
            fetched=fetching.read(directory),
            verified=verified.read(directory),
            relative=self.relative,
        )


def _evaluated_by(directory: Directory, policy: Policy, facts: Facts) -> EvaluatedBy | None:
    """The policy's command, or else the last one. The first release left that only in the owner's record."""
    if policy.evaluate is None and facts.evaluations and not facts.evaluated_by:
        with suppress(CkptdError, OSError):
            if owner := state.read_owner(directory):
                policy = recorded_policy(owner, directory.path)
    evaluator = evaluator_of(policy)
    return EvaluatedBy(evaluator.command, evaluator.metric) if evaluator else facts.evaluated_by


def _held(directory: RunDirectory) -> Iterator[Checkpoint]:
    for name in directory.names(HELD):
        yield replace(stand_in(f"{HELD}/{name}"), name=name, files=tuple(directory.files(f"{HELD}/{name}")))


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
    stamps |= {checkpoint.stamp for checkpoint in checkpoints}
    stamps -= shared_stamps(facts.sightings, run.sightings)
    vanished = facts.sightings.keys() - run.sightings.keys() - {entry.name for entry in entries}
    is_emptied = bool(vanished) and facts.sightings.keys().isdisjoint(run.sightings)
    # A trainer that rotates replaces all its saves whenever ckptd looks away for long enough.
    is_emptied &= not (facts.rotated and checkpoints)
    slimmed = {
        *facts.slimmed,
        *(each.sighting.identity for each in entries if each.slimmed and each.sighting),
    }
    own = [each for each in checkpoints if each.state is State.COMPLETE and not is_state(each.path)]
    known = [*own[:_KNOWN_AT_EACH_END], *own[_KNOWN_AT_EACH_END:][-_KNOWN_AT_EACH_END:], *run.loose[:1]]
    return replace(
        facts,
        known_files=tuple(file for each in known for file in each.files[:1]) or facts.known_files,
        emptied_at=max(facts.sightings[name].time for name in vanished) if is_emptied else facts.emptied_at,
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
