"""Matches every track of every source with the saves of one series."""

from collections.abc import Collection, Sequence

from ckptd.scores import advice
from ckptd.scores.alignment import Aligner, Unaligned
from ckptd.scores.matching import Match, match_labels, match_track
from ckptd.scores.naming import Naming
from ckptd.scores.ownership import Whose
from ckptd.scores.saves import Saves
from ckptd.scores.source import ScoreSource, Track


class Gathering:
    """`wanted` holds names in lower case, and `uncounted` the metrics of lines that have no counter."""

    def __init__(
        self,
        saves: Saves,
        sources: Sequence[ScoreSource],
        wanted: Collection[str],
        uncounted: Collection[str],
    ) -> None:
        self._saves, self._wanted = saves, wanted
        # A checkpoint's own trainer_state.json is surer than the run's, which may be an earlier training's.
        has_own = any(save.clues.own_scores for save in saves.all)
        self.sources = [
            each
            for each in sources
            if each.settings or not (has_own and each.title.endswith("trainer_state.json"))
        ]
        self._aligners = {source: Aligner(saves, source) for source in self.sources}
        # By a metric in lower case: a source that has it but gives no score, and the warning about that.
        self.doubts: dict[str, tuple[ScoreSource, str]] = {}
        own = {name.casefold() for save in saves.all for name in (*save.own, *save.clues.name_scores)}
        naming = Naming(self.sources, wanted, own, uncounted)
        # Names in lower case that stand for several things and for none alone, each with its source's name.
        self.ambiguous = {(name, source.name) for name, (source, _) in naming.alternatives.items()}
        self.ambiguous -= {
            (name.casefold(), source.name) for name, tracks in naming.tracks.items() for source, _ in tracks
        }
        for name, (source, names) in naming.alternatives.items():
            if (name, source.name) in self.ambiguous:
                self._doubt(name, source, advice.about_alternatives(source, name, names, naming.tracks))
        self.matches = {name: self._matches(name, tracks) for name, tracks in naming.tracks.items()}

    def _matches(self, name: str, tracks: list[tuple[ScoreSource, Track]]) -> list[Match]:
        if any(track.whose is Whose.OWN for _, track in tracks):
            tracks = [
                (source, track) for source, track in tracks if track.whose is Whose.OWN or source.settings
            ]
        labelled = (match_labels(self._saves, source, track) for source, track in tracks if track.labelled)
        found = [match for match in labelled if match]
        # Where rows have counters and also name these saves, the names alone count.
        decided = {match.source for match in found if len(match.counters) > 1}
        counted = (
            self._match(name, source, track)
            for source, track in tracks
            if track.parts and source not in decided
        )
        found += filter(None, counted)
        # A source that gives no score is not replaced by a lesser one that has the same metric.
        meant = self.doubts.get(name.casefold(), (None,))[0]
        if meant is None or any(each.source.settings or each.source is meant for each in found):
            return found
        is_lesser = meant.is_of_evaluation and not any(each.source.is_of_evaluation for each in found)
        return [] if meant.settings or is_lesser else found

    def _match(self, name: str, source: ScoreSource, track: Track) -> Match | None:
        known = self._saves.remembered.get(name)
        alignment = self._aligners[source].align(track, known if known and known.log == source.name else None)
        if isinstance(alignment, Unaligned):
            is_wanted = name.casefold() in self._wanted
            text = (
                advice.about_alignment(self._saves, source, track, name, alignment.possible)
                if is_wanted
                else ""
            )
            self._doubt(name, source, text)
            return None
        if track.whose is Whose.UNKNOWN:
            self._doubt(name, source, advice.about_owner(self._saves, source))
            return None
        return match_track(self._saves, source, track, alignment, name)

    def _doubt(self, name: str, source: ScoreSource, text: str) -> None:
        if name.casefold() not in self.doubts or source.settings or source.is_of_evaluation:
            self.doubts[name.casefold()] = source, text
