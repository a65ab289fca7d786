"""Which stored scores a log that is still there shows to have been misread."""

import math
from collections.abc import Iterable, Mapping, Sequence

from ckptd.model.scores import Alignment
from ckptd.scores.matching import Match
from ckptd.scores.saves import Saves
from ckptd.scores.sources.log import LABEL
from ckptd.scores.sources.ownership import Whose
from ckptd.scores.sources.segment import Segment
from ckptd.scores.sources.source import ScoreSource, Track

BySave = Mapping[int, float]


def disproved(
    saves: Saves, name: str, known: Alignment, sources: Sequence[ScoreSource], matches: Sequence[Match]
) -> list[int] | None:
    """The indexes of the saves whose stored score has to be read again, or None if the alignment has to go.

    `sources` and `matches` are what is now made of the log that `known` names. A log that was begun anew
    disproves nothing, since the stored scores are all that is left of the old one.
    """
    tracks = [track for source in sources for track in source.tracks]
    if not tracks or any(each.whose is Whose.UNKNOWN for each in tracks):
        return None
    stored = {index: save.stored[name] for index, save in enumerate(saves.all) if name in save.stored}
    older = [index for index in stored if name in saves.all[index].outdated]
    if known.counter == LABEL:
        labelled = {index for match in matches for index in (*match.values, *match.unclear)}
        return [index for index in older if index in labelled]
    numbering = saves.numberings.get(known.number)
    numbers = {index: numbering.numbers[index] if numbering else None for index in stored}
    rows = {index: known.row(number) for index, number in numbers.items() if number is not None}
    if _is_misread(known, stored, rows, tracks, matches):
        return None
    if not older:
        return []
    if not numbering or any(each.alignment.counter == LABEL for each in matches):
        return None if matches else []
    return _read_again(saves, known, older, rows, _segments(tracks, known), matches)


def _segments(tracks: Iterable[Track], known: Alignment) -> list[Segment]:
    return [each for track in tracks for each in track.segments if known.counter in each.counters]


def _is_misread(
    known: Alignment, stored: BySave, rows: BySave, tracks: Sequence[Track], matches: Sequence[Match]
) -> bool:
    """The stored scores are still in the log, but under a reading or a name that no longer counts."""
    alike = [each for each in matches if each.alignment.is_like(known)]
    if not stored:
        return not alike and (bool(matches) or not known.is_confirmed)
    if any(each.values.get(index) == value for each in alike for index, value in stored.items()):
        return False
    others = _segments((each for each in tracks if all(each.key != one.track.key for one in alike)), known)
    return any(each.at(known.counter, row) == stored[index] for index, row in rows.items() for each in others)


def _read_again(
    saves: Saves,
    known: Alignment,
    older: list[int],
    rows: BySave,
    segments: Sequence[Segment],
    matches: Sequence[Match],
) -> list[int] | None:
    """An earlier release may have stored a value that is in no row, such as the mean of two."""
    columns = [each.column(known.counter) for each in segments]
    if not columns or max(each[-1] for each in columns) < max(rows.values(), default=-math.inf):
        return []
    low = min(each[0] for each in columns)
    covered = [index for index in older if low <= rows.get(index, low)]
    if covered == older and not any(each.alignment.is_like(known) for each in matches):
        return None
    return [index for index in covered if not (saves.all[index].overtaken or saves.all[index].superseded)]
