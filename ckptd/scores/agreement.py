"""Finds the readings of one metric that survive in all its logs, and whether they agree."""

from collections.abc import Sequence

from msgspec.structs import replace

from ckptd.model.explanation import Hint
from ckptd.model.metric import SIDES, Metric, meaning_of, split_pick
from ckptd.model.scores import REVISION
from ckptd.scores import advice
from ckptd.scores.evidence import is_behind, is_confirmed, is_far, is_near
from ckptd.scores.matching import Match, match_labels, match_places, match_records, match_rows, may_stand_in
from ckptd.scores.readings import Reading, propose, trainers_reading
from ckptd.scores.refutations import refute
from ckptd.scores.saves import Saves
from ckptd.scores.sources.ownership import Whose
from ckptd.scores.sources.source import ScoreSource, Track

Tracks = Sequence[tuple[ScoreSource, Track]]


class Agreement:
    """`metric` is None unless something is ranked by this name."""

    def __init__(self, saves: Saves, name: str, tracks: Tracks, metric: Metric | None) -> None:
        self._saves, self._name, self._metric = saves, name, metric
        # For the tracks of which no reading survives.
        self.hints: list[Hint] = []
        # By a log's title: why each other reading of a wanted metric is refuted.
        self.refuted: dict[str, list[str]] = {}
        self.tracks = tracks = _meant(tracks)
        found = [[match] for each in tracks if (match := self._named_in(*each))]
        # Where rows have counters and also name these saves, the names alone count.
        decided = {match.source for [match] in found if len(match.track.key.counters) > 1}
        side = self._side = split_pick(name)[0] in SIDES
        found += (
            self._survivors(source, [track, *(() if side else _early_tracks(source, track, tracks))])
            for source, track in tracks
            if track.parts and (side or not track.key.is_early) and source not in decided
        )
        # A row that sums up an epoch is its score, and the row of the epoch's last batch is not.
        summed = {
            one.source
            for each in found
            for one in each
            if one.track.key.counters == ("epoch",) and one.values
        }
        self._by_track = [
            each
            for each in filter(None, found)
            if each[0].source not in summed
            or each[0].alignment.counter != "epoch"
            or len(each[0].track.key.counters) == 1
        ]
        self.matches = [match for each in self._by_track for match in each]

    def _named_in(self, source: ScoreSource, track: Track) -> Match | None:
        """The rows that have the saves' names, or else all the numbers in those."""
        if track.labelled:
            return match_labels(self._saves, source, track)
        if track.whose is Whose.UNKNOWN:
            return None
        metrics = [self._metric] if self._metric else [Metric(self._name, each) for each in (False, True)]
        by_records = (match_records(self._saves, source, track, each) for each in metrics)
        return next(filter(None, by_records), None) or match_places(self._saves, source, track, self._name)

    def _survivors(self, source: ScoreSource, tracks: Sequence[Track]) -> list[Match]:
        saves, name, track = self._saves, self._name, tracks[0]
        if track.whose is Whose.UNKNOWN:
            why = f"{source.title} may measure {saves.all[0].checkpoint.name}, or another training beside it"
            self.hints.append(Hint(why, advice.naming_log(saves, source)))
            return []
        known = saves.remembered.get(name)
        is_current = known and known.log == source.name and known.revision == REVISION and known.is_sole
        readings, reasons = trainers_reading(saves, source, track), dict[Reading, str]()
        if readings is None:
            readings, reasons = refute(
                [
                    one
                    for each in tracks
                    for one in propose(saves, source, each, known if is_current else None)
                ]
            )
        if source.settings and source.settings.is_mapped:
            # The user gave the offset, and it counts from the first of the numbers that fit the log.
            readings = sorted(readings, key=lambda each: abs(each.end - each.top) > each.gap)[:1]
        # A name and a stored counter often give the same rows.
        readings = list(
            {(each.track, each.counter, *each.rows): each for each in reversed(readings)}.values()
        )[::-1]
        matches = [each for reading in readings for each in self._picked(reading)]
        if (
            matches
            and not saves.is_at_rest
            and _may_be_early(readings[0])
            and len(tracks) == 1
            and not self._side
        ):
            # The counter below the first score is yet to come, and under that reading nothing has a score.
            matches.append(
                Match(source=source, track=track, alignment=replace(matches[0].alignment, is_early=True))
            )
        if (
            readings
            and readings[0].meets_a_row
            and all(each is readings[0] or each.counter != readings[0].counter for each in readings)
        ):
            for match in matches:
                match.alignment = replace(
                    match.alignment, is_sole=True, is_confirmed=is_confirmed(readings[0])
                )
        if self._metric:
            self._explain(source, reasons, has_survivors=bool(matches))
        return matches

    def _explain(self, source: ScoreSource, reasons: dict[Reading, str], *, has_survivors: bool) -> None:
        self.refuted.setdefault(source.title, []).extend(reasons.values())
        if has_survivors:
            return
        # A hint makes its reading the only one, so it is worth what that reading gives.
        counts = {
            each: len(match_rows(each, self._name, "mean").values)
            for each in reversed(reasons)
            if each.meets_a_row
            and not (each.alignment.is_early or is_behind(each) or each.numbering.repeats)
            and not ((each.is_scaled or each.counter == "line") and is_far(each))
        }
        enough = max(1, max(counts.values(), default=0) - 1, min(2, len(self._saves.all)))
        useful = [each for each, count in counts.items() if count >= enough]
        useful.sort(key=lambda each: (not is_near(each), -counts[each]))
        for each in useful[: advice.MAX_HINTS]:
            hint = advice.about_row(self._saves, source, each.track, each.alignment, self._name)
            self.hints.append(replace(hint, why=f"{hint.why}, though {reasons[each]}"))
        if not useful:
            self.hints.append(Hint(f"no row of {source.title} with {self._name} is at a checkpoint's number"))

    def _picked(self, reading: Reading) -> list[Match]:
        """Two numbers at a step are two readings, and so is one that may stand for no validation."""
        match = match_rows(reading, self._name, reading.track.pick)
        if not self._metric or match.pick:
            return [match]
        has_pairs = match.unclear and all(each.count == 2 for each in match.unclear.values())
        found = (
            [match_rows(reading, self._name, pick) for pick in ("last", "first")] if has_pairs else [match]
        )
        segment = reading.segment
        clear = (each for at, each in enumerate(segment.values) if not segment.doubt_at(at))
        has_two = may_stand_in(self._metric, match.values.values(), clear)
        return [*found, match_rows(reading, self._name, "positive")] if has_two else found

    def agreed(self) -> Match | None:
        """The fullest of the tracks whose readings all agree, unless another track contradicts it."""
        known = self._saves.remembered.get(self._name)

        def merit(match: Match) -> tuple[int, bool]:
            # One log may be flushed a little later than another.
            lead = (known is not None and known.log == match.source.name) + (not match.source.rounded)
            count = len(match.values) + len(match.unclear)
            return count + lead if count else 0, not match.source.rounded

        unanimous = (
            first for first, *others in self._by_track if all(each.is_like(first) for each in others)
        )
        chosen = max(unanimous, key=merit, default=None)
        if chosen is None or (
            not chosen.values and not chosen.unclear and any(each.values for each in self.matches)
        ):
            return None
        is_contradicted = any(all(one.contradicts(chosen.values) for one in each) for each in self._by_track)
        return None if is_contradicted else chosen


def _may_be_early(reading: Reading) -> bool:
    return reading.track.key.is_carried and reading.counter != "line" and reading.low == reading.high


def _early_tracks(source: ScoreSource, track: Track, tracks: Tracks) -> list[Track]:
    """Lines with no counter make further tracks, with the counters below them."""
    twins = (each for its, each in tracks if its is source and track.key.is_carried and each.key.is_early)
    return [each for each in twins if (each.key.name, each.key.group) == (track.key.name, track.key.group)]


def _meant(tracks: Tracks) -> Tracks:
    """A configured log goes first, then a series' own, and then an evaluation's."""
    if configured := [source.name for source, _ in tracks if source.settings]:
        tracks = [(source, track) for source, track in tracks if source.name == configured[0]]
    tracks = [(source, track) for source, track in tracks if track.whose is Whose.OWN] or tracks
    if any(source.phase == "val" for source, _ in tracks):
        has_events = any(source.held_out for source, _ in tracks)
        return [
            (source, track)
            for source, track in tracks
            if source.phase == "val"
            or (source.is_prose and meaning_of(track.key.name)[0] == "val")
            or not (source.phase or (has_events and source.mixed_units))
        ]
    return tracks
