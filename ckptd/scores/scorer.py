"""Gives a run's checkpoints their scores, scan after scan."""

import glob
import os
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import islice
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ckptd.config.policy import Policy
from ckptd.config.sources import MetricSource
from ckptd.logs.text.guess import regexes_for
from ckptd.logs.trackers.tensorboard import EVENT_FILE
from ckptd.model.explanation import Hint, LogVerdict
from ckptd.model.layout import is_output_log
from ckptd.model.metric import AUTO, Metric
from ckptd.model.run import Checkpoint, Series
from ckptd.model.scores import Alignment
from ckptd.model.sighting import Sighting
from ckptd.scores.advice import MAX_HINTS, ranking_by, setting
from ckptd.scores.auto import evident_metrics
from ckptd.scores.choice import Choice
from ckptd.scores.clues import ORDER, Clues, Logs, ScoredRun
from ckptd.scores.own import with_wanted_in_name
from ckptd.scores.saves import Saves, is_at_rest, numbers_of
from ckptd.scores.series_scores import SeriesScores
from ckptd.scores.sources.log_files import DATABASE, LogFinder
from ckptd.scores.sources.log_set import LogSet
from ckptd.scores.sources.ownership import Ownership
from ckptd.scores.sources.score_files import ScoreFiles
from ckptd.scores.sources.shared_logs import Span
from ckptd.scores.sources.source import configured_name, source_name, sources_of


class _Given(Struct, frozen=True):
    policy: Policy
    series: tuple[Series, ...]
    clues: dict[str, Clues]
    before: dict[str, Sighting]
    sightings: dict[str, Sighting]
    are_timed: bool
    auto_metric: str = ""


class Scorer:
    """One for each run, kept between scans, since it remembers how far each log has been read."""

    def __init__(self, run: Path, root: Path, is_run: Callable[[Path], bool]) -> None:
        self._run = run
        finder = LogFinder(run, root, is_run)
        self._log_set, self._score_files = LogSet(run, finder), ScoreFiles(run, finder)
        self._another = partial(Scorer, run, root, is_run)
        self._guessed: tuple[object, tuple[Hint, ...]] | None = None
        self._needs_far_logs = False
        self._refuted: dict[str, list[str]] = {}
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
        *,
        are_timed: bool,
    ) -> ScoredRun:
        """`before` is what was stored before this scan, and `sightings` what this scan saw.

        `are_timed` says that the times of the saves are the training's, and not those of a copy.
        """
        given = _Given(policy, tuple(series), dict(clues), dict(before), dict(sightings), are_timed)
        if all(metric.name != AUTO for metric in policy.wanted_metrics):
            return self._with_guesses(given, self._score(given, logs))
        stored = (each.scores.auto_metric for each in before.values() if each.scores)
        if not (chosen := next(filter(None, stored), "")):
            first = self._score(given, logs)
            if len(found := evident_metrics(clues, _names_in(first.series))) != 1:
                hints = (
                    Hint(
                        f"auto may stand for {each.name}",
                        ranking_by(policy.keep.best_by, Metric.parse(AUTO), str(each)),
                    )
                    for each in found[:MAX_HINTS]
                )
                return replace(first, hints=(*first.hints, *hints))
            chosen = str(found[0])
        return self._score(replace(given, policy=policy.with_auto(chosen), auto_metric=chosen), logs)

    def _with_guesses(self, given: _Given, scored: ScoredRun) -> ScoredRun:
        """As a last resort, try a regex on each text that mentions a missing metric, once for each save."""
        names = {name.casefold() for name in _names_in(scored.series)}
        missing = [each.name for each in given.policy.wanted_metrics if each.name.casefold() not in names]
        if not missing or any(each.flags for each in scored.hints):
            return scored
        state = missing, [each.checkpoints[-1:] for each in given.series], list(self._log_set.texts())
        if self._guessed is None or self._guessed[0] != state:
            self._guessed = state, tuple(islice(self._guesses(given, missing[0]), MAX_HINTS))
        return replace(scored, hints=(*scored.hints, *self._guessed[1]))

    def _guesses(self, given: _Given, metric: str) -> Iterator[Hint]:
        for path, tail in self._log_set.texts():
            title = os.path.relpath(path, self._run)
            for regex in regexes_for(metric, tail.first_lines()):
                table = {"file": glob.escape(title), "regex": regex}
                policy = given.policy.model_copy(update={"metrics": (MetricSource.model_validate(table),)})
                tried = self._another()._score(replace(given, policy=policy), Logs(usable=False))
                saves = (one for each in tried.series for one in each.checkpoints)
                scores = {each.name: each.metrics[metric] for each in saves if metric in each.metrics}
                if len(set(scores.values())) > 1:
                    name, score = scores.popitem()
                    why = f"{title} has lines that may give {metric}, with {score:g} for {name}"
                    yield Hint(why, setting(table))
                else:
                    yield from (each for each in tried.hints if "regex=" in "".join(each.flags))

    def _score(self, given: _Given, logs: Logs) -> ScoredRun:
        policy, series, clues, before = given.policy, given.series, given.clues, given.before
        checkpoints = [checkpoint for each in series for checkpoint in each.checkpoints]
        if not checkpoints:
            return ScoredRun(series=series, sightings=given.sightings)
        self._wanted = frozenset(metric.name.casefold() for metric in policy.wanted_metrics)
        clues = {name: with_wanted_in_name(name, each, self._wanted) for name, each in clues.items()}
        numbers = cache(lambda: _possible_rows(policy, checkpoints, clues, before))
        log_set, files = self._log_set, self._score_files
        span = Span.of(checkpoints, clues, is_believed=given.are_timed)
        for is_retry in (False, True):
            log_set.refresh(
                policy.metrics, logs, [each.name for each in checkpoints], numbers, self._wanted, span
            )
            files.refresh(checkpoints, self._wanted)
            with_files = {
                name: replace(clues.get(name, Clues()), file_scores=each)
                for name, each in files.scores.items()
            }
            given = replace(given, clues=clues | with_files)
            versions = [(log, log.version) for log in log_set.logs.values()]
            idle = time.time() - max([span.last, *(log.tail.mtime for log in log_set.logs.values())])
            resting = [
                is_at_rest([one.time for one in each.checkpoints], idle)
                for each in series
                if each.checkpoints
            ]
            places = log_set.failures, log_set.warnings, log_set.directories, log_set.unclaimed
            state = versions, places, files.changed_at, files.settles_at, resting, given
            if self._last and self._last[0] == state:
                break
            self._last = state, self._match(given, idle)
            incomplete = [log for log in log_set.logs.values() if log.missed(self._wanted)]
            # Logs further away may serve many runs, so they are read only where they are needed.
            widens = self._needs_far_logs and not log_set.looks_further
            widens &= self._wanted != {AUTO} or not evident_metrics(
                given.clues, _names_in(self._last[1].series)
            )
            log_set.looks_further |= widens
            if is_retry or not (incomplete or widens):
                break
            for log in incomplete:
                log.tail.forget()
        assert self._last is not None
        return replace(self._last[1], sightings=dict(self._last[1].sightings))

    def logs_beside(self, policy: Policy, weights: Sequence[Checkpoint]) -> ScoredRun:
        """The logs of a run that has no series. They score nothing, and a mirror copies them."""
        log_set, span = self._log_set, Span.of(weights, {}, is_believed=True)
        log_set.refresh(policy.metrics, Logs(), [each.name for each in weights], list, frozenset(), span)
        return ScoredRun(
            series=(),
            sightings={},
            log_directories=log_set.directories,
            log_files=self._files_with_scores(set()),
            logs_changed_at=max((each.tail.changed_at for each in log_set.logs.values()), default=0.0),
        )

    def log_verdicts(self) -> tuple[LogVerdict, ...]:
        """Each log's note also gives the reasons against the readings that were refuted."""
        notes = {
            path: "; ".join(dict.fromkeys(reasons)) for path, reasons in self._refuted.items() if reasons
        }
        return tuple(
            replace(each, note=f"refuted readings: {notes[each.path]}")
            if each.path in notes and not each.note
            else each
            for each in self._log_set.verdicts()
        )

    def rest(self) -> "Scorer | None":
        """What is worth keeping for a run that has stopped: nothing, if its logs are quickly read again."""
        if not any(log.missed(self._wanted) for log in self._log_set.logs.values()):
            self._last = None
        return None if self._log_set.is_slight else self

    def _choices(self, given: _Given, idle: float) -> Iterator[tuple[str, Choice]]:
        """One for each name pattern."""
        policy, logs = given.policy, self._log_set.logs
        configured = {configured_name(source) for source in policy.metrics}
        uncounted = {name for log in logs.values() if log.tail.reader for name in log.tail.reader.uncounted}
        groups: dict[str, list[Series]] = {}
        for each in given.series:
            if each.checkpoints:
                groups.setdefault(each.key, []).append(each)
        found: dict[tuple[str, Hashable], Alignment] = {}
        for key, group in sorted(groups.items(), key=lambda each: -each[1][-1].checkpoints[-1].time):
            saves = Saves(
                group,
                given.clues,
                given.before,
                given.sightings,
                policy,
                run=self._run,
                neighbours=[each for other, its in groups.items() if other != key for each in its],
                are_timed=given.are_timed,
                idle=idle,
            )
            sources = sources_of(self._run, logs, saves, Ownership(self._run, key, groups))
            saves.of_followers = found if saves.followers else {}
            choice = Choice(saves, sources, configured, policy.wanted_metrics, uncounted)
            sole = (each for each in choice.taken.values() if each.alignment.is_sole)
            found = {(each.source.name, each.track.key): each.alignment for each in sole} | found
            yield key, choice

    def _match(self, given: _Given, idle: float) -> ScoredRun:
        choices, sightings = dict(sorted(self._choices(given, idle))), dict(given.sightings)
        hints: list[Hint] = []
        alignments: list[tuple[str, Alignment]] = []
        self._refuted = {}
        scores = {key: SeriesScores(choice) for key, choice in choices.items()}
        for key, choice in choices.items():
            hints += scores[key].hints
            alignments += choice.alignments.items()
            for agreement in choice.agreements.values():
                self._refuted |= agreement.refuted
            for name, stored in choice.stored(given.auto_metric):
                if name in sightings and sightings[name].scores != stored:
                    sightings[name] = replace(sightings[name], scores=stored)
        series = tuple(scores[each.key].scored(each) if each.checkpoints else each for each in given.series)
        suppliers = {each.log for name, each in alignments if name.casefold() in self._wanted}
        # Scores in one series' names or fields say nothing of where another's are.
        apart = [[each] for each in series if len(each.checkpoints) > 1 and not suppliers]
        lacking = any(
            self._wanted - {name.casefold() for name in _names_in(each)} for each in (series, *apart)
        )
        log_set, files, logs = self._log_set, self._score_files, self._log_set.logs
        known = {source_name(self._run, entry) for entry in log_set.found}
        # Only a log shows that saves with no number are a series.
        needs_a_log = self._has_gaps(series) or any(
            ORDER in each.name_counters for each in given.clues.values()
        )
        self._needs_far_logs = bool(lacking or suppliers - known or (not suppliers and needs_a_log))
        hints += map(self._about_unclaimed, log_set.unclaimed[:MAX_HINTS] if lacking else ())
        changes = [
            log.tail.changed_at for entry, log in logs.items() if source_name(self._run, entry) in suppliers
        ]
        settling = [files.settles_at] + [log.tail.settles_at for log in logs.values() if self._wanted]
        problems = self._problems(given.policy, suppliers, lacking)
        return ScoredRun(
            series=series,
            sightings=sightings,
            warnings=tuple(dict.fromkeys(log_set.warnings + problems)),
            hints=tuple(dict.fromkeys(hints)),
            log_directories=log_set.directories,
            log_files=self._files_with_scores({each.log for _, each in alignments}),
            database_runs=tuple(path for path, _ in logs if path.parent.name == DATABASE),
            board_tags=frozenset(
                key.name for (path, _), log in logs.items() if EVENT_FILE in path.name for key in log.segments
            ),
            logs_changed_at=max([files.changed_at, *changes]),
            logs_settle_at=min(filter(None, settling), default=None),
            matched=frozenset(key for key, each in choices.items() if each.is_matched),
            auto_metric=given.auto_metric,
            doubt=self._doubt(suppliers, lacking),
        )

    def _has_gaps(self, series: Sequence[Series]) -> bool:
        """Only some checkpoints hold a wanted score themselves. The newest may be yet to get one."""
        older = (one for each in series for one in each.checkpoints[:-1])
        return any(self._wanted - {AUTO, *map(str.casefold, each.metrics)} for each in older)

    def _about_unclaimed(self, log: Path) -> Hint:
        why = f"{os.path.relpath(log, self._run)} has scores, and may have measured this run"
        return Hint(why, ("--log", str(log)))

    def _files_with_scores(self, origins: set[str]) -> tuple[Path, ...]:
        """A log that has been emptied, or was not read this time, is still where stored scores came from."""
        paths = []
        for entry in self._log_set.found:
            path, log = entry[0], self._log_set.logs.get(entry)
            if (log and (log.segments or log.labelled)) or source_name(self._run, entry) in origins:
                paths.append(path.parent if path.parent.name == DATABASE else path)
        # The command's output is private, which its scores are not, and it is never mirrored.
        paths = [each for each in paths if not is_output_log(str(each))]
        return tuple(dict.fromkeys(paths + self._score_files.files))

    def _problems(self, policy: Policy, suppliers: set[str], is_lacking: bool) -> list[str]:
        """What is wrong with the logs that matter. While a wanted metric is nowhere, any might."""
        problems = []
        for entry, log in self._log_set.logs.items():
            path, settings = entry
            problem = log.problem
            if settings and is_lacking and not problem and not log.segments and not log.labelled:
                problem = "no row has a score; check step and regex in [[watch.metrics]]"
            if problem and (settings or is_lacking or source_name(self._run, entry) in suppliers):
                problems.append(f"{os.path.relpath(path, self._run)}: {problem}")
        if is_lacking:
            present = {settings for _, settings in (*self._log_set.logs, *self._log_set.failures)}
            problems += [
                f"no log matches file = {settings.file!r} of [[watch.metrics]], which is relative to the run"
                for settings in policy.metrics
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


def _names_in(series: Sequence[Series]) -> set[str]:
    return {name for each in series for one in each.checkpoints for name in (*one.metrics, *one.readings)}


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
