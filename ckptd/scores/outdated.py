"""Which stored scores a log that is still there shows to have been misread."""

from collections.abc import Sequence

from ckptd.model.scores import Alignment
from ckptd.scores.log import LABEL
from ckptd.scores.matching import Match
from ckptd.scores.ownership import Whose
from ckptd.scores.saves import Saves
from ckptd.scores.segment import same
from ckptd.scores.source import ScoreSource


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
    segments = [each for track in tracks for each in track.segments if known.counter in each.counters]
    still_holds = any(each.alignment.is_like(known) for each in matches)
    if not still_holds:
        values = (
            (stored[index], each.at(known.counter, row)) for index, row in rows.items() for each in segments
        )
        if not stored and (matches or not known.is_confirmed):
            return None
        if any(value is not None and same(was, value) for was, value in values):
            return None
    if not older:
        return []
    if not numbering or any(each.alignment.counter == LABEL for each in matches):
        return None if matches else []
    # An earlier release may have stored a value that is in no row, such as the mean of two.
    columns = [each.column(known.counter) for each in segments]
    if not columns:
        return []
    low, high = min(each[0] for each in columns), max(each[-1] for each in columns)
    if high < max(rows.values(), default=high):
        return []
    is_covered = {index: low <= rows.get(index, low) for index in older}
    if not still_holds and all(is_covered.values()):
        return None
    return [
        index
        for index in older
        if is_covered[index] and not (saves.all[index].overtaken or saves.all[index].superseded)
    ]
