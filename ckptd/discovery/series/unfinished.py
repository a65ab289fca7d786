"""Finds the saves that are whole in themselves, but that something else shows to be unfinished."""

import re
from collections.abc import Iterator, Sequence

from ckptd.discovery.series import parts
from ckptd.discovery.series.assembly import Group, Save
from ckptd.discovery.series.entries import Place
from ckptd.model.vocabulary import UNFINISHED, suffix_of

_MARKER = re.compile(rf"\.?(.+)[-_.](?:{UNFINISHED})", re.IGNORECASE | re.DOTALL)
_INNER_MARKER = re.compile(rf"[._]*(?:{UNFINISHED})(?:\.txt)?", re.IGNORECASE)


def unfinished_saves(groups: Sequence[Group], places: Sequence[Place]) -> Iterator[tuple[str, str]]:
    """The name of each, with the reason."""
    markers = {
        place.prefix + marked[1]: name
        for place in places
        for name in place.listing.files
        if (marked := _MARKER.fullmatch(name))
    }
    for group in groups:
        yield from _short_archives(group.saves)
        yield from parts.incomplete(group.saves)
        for save in group.saves:
            entry = save.item.entry
            found = [*filter(_INNER_MARKER.fullmatch, entry.listing.files)] if entry.listing else []
            if markers:
                stem = entry.name.removesuffix(suffix_of(entry.name))
                # NeMo's one marker stands for the copy with averaged weights too.
                found += filter(None, map(markers.get, (entry.name, stem, stem.removesuffix("-EMA"))))
            if found:
                yield entry.name, f"{found[0]} marks it as unfinished"


def _short_archives(saves: Sequence[Save]) -> Iterator[tuple[str, str]]:
    """An interrupted `numpy.savez` leaves a valid archive. Only the other saves show that it lacks arrays."""
    counts = {save.item.entry.name: save.item.reading.inspection.array_count for save in saves}
    usual = max(counts.values(), default=0)
    for name, count in counts.items():
        if 0 < count < usual:
            yield name, f"it holds {count} arrays, and others hold {usual}"
