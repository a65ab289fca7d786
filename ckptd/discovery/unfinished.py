"""Finds the saves that are whole in themselves, but that something else shows to be unfinished."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache

from ckptd.discovery.assembly import Group, Save
from ckptd.discovery.entries import Place
from ckptd.discovery.names import without_numbers
from ckptd.discovery.words import (
    TENSOR_SUFFIXES,
    UNFINISHED,
    names_optimizer,
    names_training_state,
    suffix_of,
)
from ckptd.model.run import State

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
        yield from _lacking_parts(group.saves)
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


def _lacking_parts(saves: Sequence[Save]) -> Iterator[tuple[str, str]]:
    """Directories that lack a file of weights, or one rank's share, which the two saves before them have.

    A training that goes on with fewer parts shows in a second such save, or in parts that have grown.
    """
    whole = [save for save in saves if save.item.entry.listing and save.state is State.COMPLETE]
    sizes = [_sizes_of_parts(save) for save in whole]
    kinds = [Counter(map(without_numbers, each)) for each in sizes]
    how_many = Counter(frozenset(each.items()) for each in kinds)
    for index in range(2, len(whole)):
        earlier, usual, own = kinds[index - 2 : index + 1]
        if not (own < usual == earlier and how_many[frozenset(own.items())] == 1):
            continue
        # A save with no optimizer at all is a model still, which only cannot be resumed from.
        lacking = {kind for kind in usual - own if own[kind] or not names_optimizer(kind)}
        before, now = (
            {name: size for name, size in each.items() if without_numbers(name) in lacking}
            for each in sizes[index - 1 : index + 1]
        )
        missing = sorted(before.keys() - now.keys())
        if missing and sum(now.values()) + before[missing[-1]] / 2 < sum(before.values()):
            yield whole[index].item.entry.name, f"it lacks {missing[-1]}, which the saves before it have"


def _sizes_of_parts(save: Save) -> dict[str, int]:
    """Of its files of weights and of optimizer state, by their paths inside it."""
    start = len(save.item.entry.path) + 1
    sizes = {file.path[start:]: file.size for file in save.item.files if file.path.endswith(TENSOR_SUFFIXES)}
    return {name: size for name, size in sizes.items() if not _is_other_state(name)}


@lru_cache(maxsize=4096)
def _is_other_state(name: str) -> bool:
    """A scheduler's or a random generator's state, of which each rank may save a copy."""
    return names_training_state(name) and not names_optimizer(name) and "model" not in name
