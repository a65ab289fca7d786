"""Turns one directory into a `Run`, again and again."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from ckptd.config.policy import Policy
from ckptd.discovery.assembly import Group, Save, SeriesFinder
from ckptd.discovery.checkpoints import (
    BuiltCheckpoint,
    build,
    checkpoint_of,
    files_of,
    mark_short_archives,
    not_resumable,
)
from ckptd.discovery.disk import CLOCK_TICK_NS, GONE, describe
from ckptd.discovery.entries import Entry, Place, list_places
from ckptd.discovery.extras import captured_groups, hints_of, loose_entries, marker_time, own_averages
from ckptd.discovery.history import count_new_saves, sight
from ckptd.discovery.home_rule import takes_no_entries
from ckptd.discovery.layout import Exclusions
from ckptd.discovery.links import link_targets, needed_by_links
from ckptd.discovery.names import sort_names
from ckptd.discovery.pointers import Pointer, find_pointers
from ckptd.discovery.reader import Reader
from ckptd.discovery.scores.clues import Logs, ScoredRun
from ckptd.discovery.scores.scorer import Scorer
from ckptd.discovery.series import labels_of, rewind_warnings, split_series, with_needs
from ckptd.discovery.settling import Settling
from ckptd.discovery.trainers import TRAINERS
from ckptd.discovery.trainers.base import ParsedFiles, RunView, Trainer
from ckptd.model.layout import CAPTURED
from ckptd.model.run import Checkpoint, Run, Series, State
from ckptd.model.sighting import Sighting

# A directory of more files than this, none a checkpoint, is listed again only when its entries change.
MANY_FILES = 1000
# A lab has thousands of finished runs, so those give up the caches that are quick to build again.
_IDLE_AFTER = 3600.0
_MAX_CHECKPOINTS_TO_REBUILD = 200

_TRAINERS = {trainer.name: trainer for trainer in TRAINERS}


class Scanner:
    """Scans one run. It writes nothing, and between scans it holds only what saves time."""

    def __init__(self, run: Path, root: Path, cache: object = None) -> None:
        self.run, self.root = run, root
        self.reader = Reader(run, cache)
        self.records = ParsedFiles(run)
        self.settling = Settling()
        self.scorer = Scorer(run, root)
        self.built: dict[str, BuiltCheckpoint] = {}
        # The last scan of a large directory with no checkpoints, and the directory's time and policy then.
        self._data: tuple[tuple[int, Policy], Run] | None = None

    def scan(
        self,
        policy: Policy,
        sightings: Mapping[str, Sighting],
        *,
        home: Path | None = None,
        copied: bool = False,
        remote: bool = False,
        read_logs: bool = True,
        renamed: Collection[Path] = (),
    ) -> Run:
        """`copied`: the run and its state were copied. `renamed`: absolute paths that a rename brought."""
        home = home or self.run
        self.reader.begin(policy.weights_key, home)
        self.settling.begin(policy.settle_for, remote=remote)
        arrived = {str(path.relative_to(self.run)) for path in renamed if path.is_relative_to(self.run)}
        scan = _Scan(self, home, policy, sightings, copied, arrived)
        try:
            changed = os.stat(self.run).st_ctime_ns
            is_quiet = time.time_ns() - changed > CLOCK_TICK_NS
            if self._data and self._data[0] == (changed, policy):
                return self._data[1]
            run = scan.run(read_logs)
        except OSError as error:
            is_gone = isinstance(error, GONE) and error.filename == str(self.run)
            doubt = "" if is_gone else f"{error.filename or self.run} cannot be read: {describe(error)}"
            return Run(path=self.run, home=home, doubt=doubt, sightings=dict(sightings))
        self.reader.end()
        self.built = scan.built
        self._data = ((changed, policy), run) if is_quiet and scan.is_data else None
        if _may_drop_caches(run):
            self.built = {}
            self.reader.pack()
            self.scorer.rest()
        return run

    def dump_cache(self) -> object | None:
        """What a later process can start from, fit for JSON. None if that has not changed."""
        return self.reader.dump()


def _may_drop_caches(run: Run) -> bool:
    saves = [checkpoint.time for checkpoint in run.checkpoints]
    return 0 < len(saves) <= _MAX_CHECKPOINTS_TO_REBUILD and time.time() - max(saves) > _IDLE_AFTER


class _Scan:
    def __init__(
        self,
        scanner: Scanner,
        home: Path,
        policy: Policy,
        before: Mapping[str, Sighting],
        copied: bool,
        arrived: set[str],
    ) -> None:
        self.scanner, self.path, self.home, self.policy = scanner, scanner.run, home, policy
        self.before, self.copied, self.arrived = before, copied, arrived
        self.exclusions = Exclusions(scanner.root, scanner.run, policy)
        self.sightings: dict[str, Sighting] = {}
        self.built: dict[str, BuiltCheckpoint] = {}
        self.is_data = False

    def run(self, read_logs: bool) -> Run:
        places = list_places(str(self.path), str(self.home), self.exclusions, self.policy)
        found = self._assemble(places)
        saves = {save.item.entry.name: save for group in found.series for save in group.saves}
        views = self._views(found.series, places)
        for trainer, view in views:
            for name, problem in trainer.unfinished(view).items():
                if saves[name].state is State.COMPLETE:
                    saves[name].state, saves[name].problem = State.INCOMPLETE, problem
        for group in found.series:
            mark_short_archives(group.saves)
        labels = labels_of([group.key for group in found.series])
        counts = self._ordinals_of_removed(saves)
        series = tuple(
            each
            for group in found.series
            for each in self._series(group, labels[group.key], counts.get(group.key.rpartition("/")[2], 0))
        )
        scored = (
            self._score(series, views) if read_logs else ScoredRun(series=series, sightings=self.sightings)
        )
        main = views[0] if views else None

        needs = defaultdict(list)
        for name, reason in self._needs(scored.series, places, saves, views):
            needs[name].append(reason)
        pointers = self._pointers(places, saves, scored.log_files)
        indexes = {name for trainer, _ in views for name in trainer.indexes}
        for pointer in pointers:
            for name in () if pointer.path.rpartition("/")[2] in indexes else pointer.targets:
                needs[name].append(f"named in `{pointer.path}`")
        aliases = indexes | {pointer.path.rpartition("/")[2] for pointer in pointers}
        loose = self._loose(loose_entries(self.path, found.unnumbered, self.policy))
        for item in found.pending:
            if item.entry.name not in saves:
                self.scanner.settling.is_settled(item.entry.name, item.files, item.reading.mtime_ns)
        is_empty = not (series or loose or found.pending or self.before or self.policy.capture)
        files = places[0].listing.files
        self.is_data = is_empty and len(files) > MANY_FILES and not places[0].listing.directories
        return Run(
            path=self.path,
            home=self.home,
            takes_no_entries=takes_no_entries(
                places, saves.values(), loose, aliases, self.policy.output_dirs
            ),
            series=with_needs(scored.series, needs),
            trainer=main[0].name if main else "",
            rotation_setting=main[0].rotation_setting if main else "",
            loose=loose,
            warnings=(*rewind_warnings(series), *scored.warnings),
            hints=tuple(hints_of(self.path, self.policy, found, loose)),
            doubt=scored.doubt,
            log_directories=scored.log_directories,
            log_files=scored.log_files,
            logs_changed_at=scored.logs_changed_at,
            logs_settle_at=scored.logs_settle_at,
            settles_in=self.scanner.settling.wait,
            sightings=self._to_remember(scored.sightings, places),
            marker_time=marker_time(self.path, places, self.policy.done.marker),
        )

    def _score(self, series: Sequence[Series], views: list[tuple[Trainer, RunView]]) -> ScoredRun:
        clues = {name: built.clues for name, built in self.built.items()}
        for trainer, view in views:
            trainer.correct_clues(view.over(series), clues)
        logs = views[0][0].logs(views[0][1].over(series)) if views else Logs()
        return self.scanner.scorer.score(self.policy, series, clues, logs, self.before, self.sightings)

    def _assemble(self, places: list[Place]) -> SeriesFinder:
        found = SeriesFinder(self.scanner.reader, self.before)
        skipped = own_averages(self.scanner.records, places)
        if self.policy.capture:
            skipped.add(self.policy.capture)
        found.add_places(places, self.policy.pattern, skipped)
        for group in captured_groups(self.home):
            found.add_series(group)
        found.series.sort(key=lambda group: group.key)
        return found

    def _views(self, groups: list[Group], places: list[Place]) -> list[tuple[Trainer, RunView]]:
        """Each trainer that wrote a series, the one with the most checkpoints first."""
        views: dict[str, RunView] = {}
        for group in groups:
            writers = Counter(save.item.reading.trainer for save in group.saves)
            for name in writers.keys() & _TRAINERS.keys():
                prefixes = [place.prefix for place in places]
                view = views.setdefault(name, RunView(self.path, prefixes, self.scanner.records, {}))
                for save in group.saves:
                    reading = save.item.reading
                    view.saves[save.item.entry.name] = (save.step, reading.mtime_ns, reading.notes)
        ranked = sorted(views, key=lambda name: (-len(views[name].saves), name))
        return [(_TRAINERS[name], views[name]) for name in ranked]

    def _ordinals_of_removed(self, present: Collection[str]) -> dict[str, int]:
        """The highest ordinal among the sightings of what is gone, by the last part of its series' key."""
        ordinals = {
            name.rpartition("/")[2]: self.before[name].ordinal for name in self.before.keys() - present
        }
        families = sort_names(ordinals, self.policy.pattern).families
        return {key: max(ordinals[member.name] for member in each.members) for key, each in families.items()}

    def _sight(self, save: Save) -> Sighting:
        """The save's sighting. Its state becomes CHANGING unless it has settled."""
        entry, reading = save.item.entry, save.item.reading
        sighting = sight(entry.name, reading, self.before.get(entry.name), copied=self.copied)
        files = files_of(save)
        is_whole = save.state is State.COMPLETE
        if is_whole and len(files) == 1 and sighting.fingerprint:
            return sighting
        at_once = is_whole and (
            entry.path.startswith(CAPTURED) or not self.arrived.isdisjoint((entry.path, *entry.members[:1]))
        )
        mtime_ns = max([file.mtime_ns for file in files], default=reading.mtime_ns)
        if not self.scanner.settling.is_settled(entry.name, files, mtime_ns, at_once=at_once):
            save.state, save.problem = State.CHANGING, ""
        return sighting

    def _series(self, group: Group, label: str, highest: int) -> list[Series]:
        lacking = not_resumable(group.saves)
        checkpoints, uncounted = [], {}
        for save in group.saves:
            name = save.item.entry.name
            sighting = self.sightings[name] = self._sight(save)
            if not sighting.fingerprint:
                uncounted[name] = save.item.reading.fingerprint
            if before := self.before.get(name):
                highest = max(highest, before.ordinal)
            self.built[name] = build(save, sighting, name not in lacking, self.scanner.built.get(name))
            checkpoint = self.built[name].checkpoint
            if save.item.entry.listing and any(
                self.exclusions.excludes(file.path) for file in checkpoint.files
            ):
                checkpoint = replace(checkpoint, needed=("exclude matches a file in it",))
            checkpoints.append(checkpoint)
        checkpoints.sort(key=lambda each: (each.step, each.time))
        if uncounted:
            count_new_saves(checkpoints, uncounted, self.sightings, highest)
            checkpoints = [
                replace(each, ordinal=self.sightings[each.name].ordinal) if each.name in uncounted else each
                for each in checkpoints
            ]
        return split_series(group, label, checkpoints, self.sightings)

    def _needs(
        self,
        series: tuple[Series, ...],
        places: list[Place],
        saves: Mapping[str, Save],
        views: list[tuple[Trainer, RunView]],
    ) -> list[tuple[str, str]]:
        if not series:
            return []
        inner_links = [link for save in saves.values() for link in save.item.links]
        checkpoints = (checkpoint for each in series for checkpoint in each.checkpoints)
        needs = needed_by_links(checkpoints, link_targets(self.path, places, inner_links))
        return needs + [need for trainer, view in views for need in trainer.needed(view.over(series))]

    def _pointers(
        self, places: list[Place], saves: Mapping[str, Save], logs: Collection[Path]
    ) -> list[Pointer]:
        if not saves:
            return []
        counters = {name: save.counters or {"": save.step} for name, save in saves.items()}
        saved_in_all = max(self.sightings[name].ordinal for name in saves)
        return find_pointers(self.path, places, self.scanner.records, counters, saved_in_all, logs)

    def _loose(self, entries: list[Entry]) -> tuple[Checkpoint, ...]:
        loose = []
        for item in filter(None, map(self.scanner.reader.read, entries)):
            inspection = item.reading.inspection
            is_unfinished = inspection.state is State.INCOMPLETE and item.entry.name.count(".") > 0
            if inspection.has_weights or is_unfinished or item.entry.name == self.policy.capture:
                save = Save(item, 0, {}, inspection.state, inspection.problem)
                loose.append(checkpoint_of(save, self._sight(save)))
        return tuple(loose)

    def _to_remember(self, sightings: dict[str, Sighting], places: list[Place]) -> dict[str, Sighting]:
        """Until a new save under an old name is complete, a failed read may be all that has changed."""
        for name, before in self.before.items():
            now = sightings.get(name)
            if now is not None and before.fingerprint and not now.fingerprint:
                sightings[name] = before
        # What is still there but is no longer taken for a checkpoint may be again.
        if unclaimed := self.before.keys() - sightings.keys():
            present = {entry.name for place in places for entry in place.entries.values()}
            sightings |= {name: self.before[name] for name in unclaimed & present}
        return sightings
