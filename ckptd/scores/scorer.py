"""Gives a run's checkpoints their scores, scan after scan."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from ckptd.config.policy import Policy
from ckptd.model.explanation import LogVerdict
from ckptd.model.layout import STATE
from ckptd.model.run import Checkpoint, Series
from ckptd.model.sighting import Sighting
from ckptd.model.text import listed
from ckptd.scores.advice import WHERE
from ckptd.scores.choice import Choice
from ckptd.scores.clues import Clues, Logs, ScoredRun
from ckptd.scores.gathering import Gathering
from ckptd.scores.log_files import DATABASE, LogFinder
from ckptd.scores.log_set import LogSet
from ckptd.scores.ownership import Ownership
from ckptd.scores.saves import Saves, numbers_of
from ckptd.scores.score_files import ScoreFiles
from ckptd.scores.source import configured_name, is_trackers, source_name, sources_of


class Scorer:
    """One for each run, kept between scans, since it remembers how far each log has been read."""

    def __init__(self, run: Path, root: Path) -> None:
        self._run = run
        finder = LogFinder(run, root)
        self._log_set, self._score_files = LogSet(run, finder), ScoreFiles(run, finder)
        self._needs_trackers = False
        self._policy: Policy | None = None
        self._wanted: frozenset[str] = frozenset()
        self._last: tuple[tuple[object, ...], ScoredRun] | None = None

    def score(
        self,
        policy: Policy,
        series: Sequence[Series],
        clues: Mapping[str, Clues],
        logs: Logs,
        before: Mapping[str, Sighting],
        sightings: Mapping[str, Sighting],
    ) -> ScoredRun:
        """`before` is what was stored before this scan, and `sightings` what this scan saw."""
        checkpoints = [checkpoint for each in series for checkpoint in each.checkpoints]
        if not checkpoints:
            return ScoredRun(series=tuple(series), sightings=dict(sightings))
        if policy is not self._policy:
            self._policy = policy
            self._wanted = frozenset(metric.name.casefold() for metric in policy.wanted_metrics)
        numbers = cache(lambda: _possible_rows(policy, checkpoints, clues, before))
        own = {each.name.rpartition("/")[0] for each in checkpoints if not each.name.startswith(STATE)} - {""}
        log_set, files = self._log_set, self._score_files
        times = [each.time for each in checkpoints]
        for is_retry in (False, True):
            log_set.refresh(policy.metrics, logs, own, numbers, self._wanted, (min(times), max(times)))
            files.refresh(checkpoints, self._wanted)
            with_files = {
                name: replace(clues.get(name, Clues()), file_scores=each)
                for name, each in files.scores.items()
            }
            clues = {**clues, **with_files}
            versions = [(log, log.version) for log in log_set.logs.values()]
            state = (
                versions,
                log_set.failures,
                log_set.warnings,
                log_set.directories,
                log_set.unclaimed,
                files.changed_at,
                files.settles_at,
            )
            given = (
                policy.wanted_metrics,
                policy.metrics,
                tuple(series),
                dict(clues),
                dict(before),
                dict(sightings),
            )
            if self._last and self._last[0] == (state, given):
                break
            self._last = (state, given), self._match(policy, series, clues, before, sightings)
            incomplete = [log for log in log_set.logs.values() if log.missed(self._wanted)]
            # The stores of trackers further up serve many runs, so they are read only where they are needed.
            widens = self._needs_trackers and not log_set.looks_further
            log_set.looks_further |= widens
            if is_retry or not (incomplete or widens):
                break
            for log in incomplete:
                log.tail.forget()
        assert self._last is not None
        return replace(self._last[1], sightings=dict(self._last[1].sightings))

    def log_verdicts(self) -> tuple[LogVerdict, ...]:
        return tuple(self._log_set.verdicts())

    def rest(self) -> None:
        """Forget the last result, unless working it out again would read a log from its start."""
        if not any(log.missed(self._wanted) for log in self._log_set.logs.values()):
            self._last = None

    def _match(
        self,
        policy: Policy,
        series: Sequence[Series],
        clues: Mapping[str, Clues],
        before: Mapping[str, Sighting],
        sightings: Mapping[str, Sighting],
    ) -> ScoredRun:
        configured = {configured_name(source) for source in policy.metrics}
        groups: dict[str, list[Series]] = {}
        for each in series:
            if each.checkpoints:
                groups.setdefault(each.key, []).append(each)
        scored: dict[str, Checkpoint] = {}
        updated = dict(sightings)
        warnings = list(self._log_set.warnings)
        suppliers: set[str] = set()
        origins: set[str] = set()
        logged: dict[str, dict[str, tuple[int, float]]] = {}
        logs, matched = self._log_set.logs, set()
        uncounted = {name for log in logs.values() if log.tail.reader for name in log.tail.reader.uncounted}
        for key, group in groups.items():
            saves = Saves(
                group,
                clues,
                before,
                sightings,
                self._wanted,
                run_name=self._run.name,
                has_neighbours=len(groups) > 1,
            )
            sources = sources_of(self._run, logs, saves, Ownership(self._run, key, groups))
            choice = Choice(
                saves, Gathering(saves, sources, self._wanted, uncounted), configured, policy.wanted_metrics
            )
            warnings += choice.warnings
            logged[key] = choice.logged_best
            if choice.is_matched:
                matched.add(key)
            origins |= {one.log for one in choice.alignments.values()}
            suppliers |= {
                one.log for name, one in choice.alignments.items() if name.casefold() in self._wanted
            }
            results = zip(
                saves.all, choice.metrics, choice.skipped, choice.needed, choice.stored(), strict=True
            )
            for index, (save, metrics, skipped, needed, stored) in enumerate(results):
                name = save.checkpoint.name
                scored[name] = replace(
                    save.checkpoint,
                    metrics=metrics,
                    skipped=skipped,
                    score_origins=choice.origins(index),
                    needed=(*save.checkpoint.needed, *needed),
                )
                if name in updated and updated[name].scores != stored:
                    updated[name] = replace(updated[name], scores=stored)
        found = {name.casefold() for name in {name for each in scored.values() for name in each.metrics}}
        is_lacking = bool(self._wanted - found)
        self._needs_trackers = is_lacking or any(map(is_trackers, suppliers))
        files = self._score_files
        changes = [
            log.tail.changed_at for entry, log in logs.items() if source_name(self._run, entry) in suppliers
        ]
        settling = [files.settles_at] + [log.tail.settles_at for log in logs.values() if self._wanted]
        return ScoredRun(
            series=tuple(
                replace(
                    each,
                    checkpoints=tuple(scored[one.name] for one in each.checkpoints),
                    logged_best={} if each.superseded else logged.get(each.key, {}),
                )
                for each in series
            ),
            sightings=updated,
            warnings=tuple(dict.fromkeys(warnings + self._problems(suppliers, is_lacking))),
            log_directories=self._log_set.directories,
            log_files=self._files_with_scores(origins),
            database_runs=tuple(path for path, _ in logs if path.parent.name == DATABASE),
            logs_changed_at=max([files.changed_at, *changes]),
            logs_settle_at=min(filter(None, settling), default=None),
            matched=frozenset(matched),
            doubt=self._doubt(suppliers, is_lacking),
        )

    def _files_with_scores(self, origins: set[str]) -> tuple[Path, ...]:
        """A log that has been emptied, or was not read this time, is still where stored scores came from."""
        paths = []
        for entry in self._log_set.found:
            path, log = entry[0], self._log_set.logs.get(entry)
            if (log and (log.segments or log.labelled)) or source_name(self._run, entry) in origins:
                paths.append(path.parent if path.parent.name == DATABASE else path)
        return tuple(dict.fromkeys(paths + self._score_files.files))

    def _problems(self, suppliers: set[str], is_lacking: bool) -> list[str]:
        """What is wrong with the logs that matter. While a wanted metric is nowhere, any might."""
        problems = []
        for entry, log in self._log_set.logs.items():
            path, settings = entry
            problem = log.problem
            if settings and is_lacking and not problem and not log.segments and not log.labelled:
                problem = "no row has a score; check step and regex in [[watch.metrics]]"
            if problem and (settings or is_lacking or source_name(self._run, entry) in suppliers):
                problems.append(f"{os.path.relpath(path, self._run)}: {problem}")
        if is_lacking and (unclaimed := self._log_set.unclaimed):
            problems.append(
                f"nothing shows that {listed(unclaimed, 3)} measured this run: if the first did, "
                f"put `metrics = [{{ file = {json.dumps(unclaimed[0], ensure_ascii=False)} }}]` "
                f"{WHERE}"
            )
        if is_lacking and self._policy:
            present = {settings for _, settings in (*self._log_set.logs, *self._log_set.failures)}
            problems += [
                f"no log matches file = {settings.file!r} of [[watch.metrics]], which is relative to the run"
                for settings in self._policy.metrics
                if settings not in present
            ]
        return problems

    def _doubt(self, suppliers: set[str], is_lacking: bool) -> str:
        for entry, reason in self._log_set.failures.items() if self._wanted else ():
            path, settings = entry
            name = source_name(self._run, entry)
            below = any(each.startswith(f"{os.path.relpath(path, self._run)}/") for each in suppliers)
            if settings or is_lacking or not suppliers or name in suppliers or below:
                return f"cannot read {path}, which may hold scores: {reason}"
        return ""


def _possible_rows(
    policy: Policy,
    checkpoints: Sequence[Checkpoint],
    clues: Mapping[str, Clues],
    before: Mapping[str, Sighting],
) -> list[int]:
    """The rows that must not be dropped from memory, since a checkpoint may ask for them."""
    stored = {one for each in before.values() if each.scores for one in each.scores.alignments}
    mappings = {(offset, 1.0) for offset in (-1, 0, 1)} | {(each.offset, each.scale) for each in stored}
    mappings |= {(source.offset or 0, source.scale or 1.0) for source in policy.metrics}
    numbers = {
        number for each in checkpoints for number in numbers_of(each, clues.get(each.name, Clues())).values()
    }
    return sorted({round((number - offset) * scale) for number in numbers for offset, scale in mappings})
