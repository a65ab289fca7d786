"""Works out which of a log's counters holds which of a checkpoint's numbers, or says why it cannot."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from ckptd.logs.names import role_of
from ckptd.model.scores import Alignment
from ckptd.scores import scaling
from ckptd.scores.numbering import Numbering
from ckptd.scores.offsets import Pairing, agree
from ckptd.scores.reach import Reach, may_pair, reach_of, unit_of
from ckptd.scores.saves import Saves
from ckptd.scores.source import ScoreSource, Track

_SAME_UNIT = (Reach.LEVEL, Reach.LATE)


class Unaligned(Struct, frozen=True):
    """The alignments that remain possible, the likeliest first. There may be none."""

    possible: Sequence[Alignment]


class Aligner:
    """Aligns the tracks of one source. Those that share a counter share their evidence of its offset."""

    def __init__(self, saves: Saves, source: ScoreSource) -> None:
        self._saves, self._source = saves, source
        self._pairings: dict[Track, list[tuple[Pairing, Reach]]] | None = None

    def align(self, track: Track, known: Alignment | None) -> Alignment | Unaligned:
        """`known` is what was stored for this metric of this source."""
        settings = self._source.settings
        if not (settings and (settings.step or settings.is_mapped)) and (exact := self._exact(track)):
            return exact if exact.counter in track.counters else Unaligned(())
        pairings = self._pairings_of(track)
        if settings and settings.is_mapped:
            return self._configured(track, pairings)
        if known and (known.number not in self._saves.numberings or known.counter not in track.counters):
            known = None
        if known and known.scale != 1:
            return known
        if not known and (proven := next(filter(None, (pairing.proven for pairing, _ in pairings)), None)):
            return replace(proven, is_confirmed=True)
        results = self._results(track, pairings, known)
        if known and known.is_confirmed and (not results or _is_pair(results[0], known)):
            return known
        if not results:
            return self._by_times(track) or Unaligned(self._possible(track, pairings))
        chosen = results[0]
        if rival := next((each for each in results[1:] if self._is_rival(track, chosen, each)), None):
            return known if known and known.is_confirmed else Unaligned((chosen, rival))
        return replace(chosen, is_confirmed=chosen.is_confirmed or self._ends_with_the_saves(track, chosen))

    def _exact(self, track: Track) -> Alignment | None:
        """The trainer's module knows the row. If the track lacks that counter, it has no row of a save."""
        exact = [each for each in self._saves.numberings.values() if each.origin == "row"]
        if self._source.is_prose and "epoch" in track.counters and track.segments[0].epochs[0] > 0:
            # Keras prints epochs from 1, as in its names, while it logs them from 0.
            named = self._saves.numberings.get("name:epoch") or self._saves.numberings.get("name:")
            exact = [each for each in exact if each.unit != "epoch" or not named or each.top == named.top]
        fitting = [each for each in exact if each.unit in track.counters]
        chosen = next(iter(fitting or ([] if self._source.settings else exact)), None)
        return Alignment(number=chosen.name, counter=chosen.unit, is_confirmed=True) if chosen else None

    def _numberings(self) -> list[Numbering]:
        # A configured offset is from the checkpoint's number as the user sees it, not from the trainer's row.
        numberings = [each for each in self._saves.numberings.values() if each.origin != "row"]
        settings = self._source.settings
        if settings and settings.scale is not None:
            return [each for each in numberings if each.origin == "name"][:1] or numberings[:1]
        if settings and settings.step and role_of(settings.step)[0] == "epoch":
            in_unit = [each for each in numberings if each.unit == "epoch"]
            return in_unit + [each for each in numberings if each.name == "name:"] if in_unit else numberings
        return numberings

    def _pairings_of(self, track: Track) -> list[tuple[Pairing, Reach]]:
        if self._pairings is None:
            saves, source = self._saves, self._source
            pools: dict[tuple[Numbering, str, bool], list[tuple[Track, Reach]]] = {}
            for each in source.tracks:
                for numbering in self._numberings() if each.parts else ():
                    for counter in each.counters:
                        if may_pair(saves, numbering, source, each, counter):
                            reach = reach_of(saves, numbering, source, each, counter)
                            pools.setdefault((numbering, counter, reach in _SAME_UNIT), []).append(
                                (each, reach)
                            )
            self._pairings = {}
            for (numbering, counter, _), pool in pools.items():
                pairing = Pairing(saves, source, numbering, counter, [each for each, _ in pool])
                for each, reach in pool:
                    self._pairings.setdefault(each, []).append((pairing, reach))
        # A track of picked values is a copy, which has its original's key.
        found = self._pairings.get(track) or next(
            (v for k, v in self._pairings.items() if k.key == track.key), []
        )
        return sorted(found, key=lambda pair: pair[0].rank)

    def _configured(self, track: Track, pairings: list[tuple[Pairing, Reach]]) -> Alignment | Unaligned:
        """The user gives the offset. Which number it is from still follows from how far the log reaches."""
        settings = self._source.settings
        assert settings is not None
        offset, scale = settings.offset or 0, settings.scale or 1.0
        options = [
            (reach.value if settings.scale is None else 0, replace(pairing.at(offset), scale=scale))
            for pairing, reach in pairings
        ]
        if settings.scale is not None and not options:
            options = [
                (0, Alignment(number=each.name, counter=track.counters[0], offset=offset, scale=scale))
                for each in self._numberings()
                if track.counters
            ]
        return min(options, key=lambda pair: pair[0])[1] if options else Unaligned(())

    def _results(
        self, track: Track, pairings: list[tuple[Pairing, Reach]], known: Alignment | None
    ) -> list[Alignment]:
        """What the pairings that nothing contradicts come to, the surest first."""
        level = [pairing for pairing, reach in pairings if reach is Reach.LEVEL]
        results = []
        for pairing, reach in pairings:
            is_outdone = reach is Reach.LATE and any(_outdoes(each, pairing, track) for each in level)
            if reach not in _SAME_UNIT or is_outdone:
                continue
            if known and _is_pair(pairing.at(0), known):
                results.append((-1, known))
            elif pairing.inferred:
                results.append(pairing.inferred)
        return [alignment for _, alignment in sorted(results, key=lambda pair: pair[0])]

    def _is_rival(self, track: Track, one: Alignment, other: Alignment) -> bool:
        """Whether two alignments in different units give some checkpoint different values."""
        first, second = (self._saves.numberings[each.number] for each in (one, other))
        if one.counter == other.counter and first.counts_like(second):
            return False
        segment = track.segments[-1]
        values = (
            (segment.at(one.counter, one.row(a)), segment.at(other.counter, other.row(b)))
            for a, b in zip(first.numbers, second.numbers, strict=True)
            if a is not None and b is not None
        )
        return any(a is not None and b is not None and not agree(a, b) for a, b in values)

    def _ends_with_the_saves(self, track: Track, alignment: Alignment) -> bool:
        numbering = self._saves.numberings[alignment.number]
        beyond = track.segments[-1].column(alignment.counter)[-1] - alignment.row(numbering.top)
        return len(numbering.sorted) > 2 and 0 <= beyond < numbering.gap

    def _by_times(self, track: Track) -> Alignment | None:
        named = [each for each in self._numberings() if each.origin == "name"][:1]
        found = (
            scaling.by_times(self._saves, numbering, track.segments[-1], counter)
            for numbering in named
            for counter in track.counters
        )
        alignment = next(filter(None, found), None)
        return alignment and replace(alignment, is_confirmed=True)

    def _possible(self, track: Track, pairings: list[tuple[Pairing, Reach]]) -> list[Alignment]:
        """What a user may be asked to choose from."""
        segment = track.segments[-1]
        pairs = [(pairing.numbering, pairing.counter) for pairing, reach in pairings if reach is Reach.LEVEL]
        named = [each for each in self._numberings() if each.origin == "name"][:1]
        pairs += [(numbering, counter) for numbering in named for counter in track.counters]
        found = next(filter(None, (scaling.possible(each, segment, counter) for each, counter in pairs)), [])
        plain = [
            pairing.at(0)
            for pairing, reach in pairings
            if reach not in _SAME_UNIT and pairing.numbering in named
        ]
        return list(dict.fromkeys([*found[:1], *plain[:1], *found[1:]]))[:2]


def _outdoes(level: Pairing, late: Pairing, track: Track) -> bool:
    """A counter that ends with the saves is their unit, even while its offset is unknown.

    Only if it has another unit's name may the rows be late ones instead, provided that they are at saves.
    """
    if level.counter == late.counter and level.numbering.counts_like(late.numbering):
        return False
    starts_before_the_saves = track.segments[-1].column(late.counter)[0] < late.numbering.stride - 1
    return level.numbering.unit in (unit_of(level.counter), "") or starts_before_the_saves


def _is_pair(one: Alignment, other: Alignment) -> bool:
    return (one.number, one.counter) == (other.number, other.counter)
