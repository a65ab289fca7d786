"""Tells saves apart over time: which were seen before, in which order they came, and which a rewind left."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from msgspec.structs import replace

from ckptd.discovery.reading import Reading
from ckptd.model.run import Checkpoint, State, digest
from ckptd.model.sighting import Sighting

# Less than this between a higher step and a later, lower one is a copy or a slow parallel save.
REWIND_GAP = 600.0


def sight(name: str, reading: Reading, before: Sighting | None, *, copied: bool) -> Sighting:
    """The earlier sighting if this is the same save, or else a new one. That has no fingerprint yet."""
    if before is not None:
        if reading.stamp in before.stamps or (
            not reading.mtime_ns and reading.inspection.state is State.UNREADABLE
        ):
            # Slimming changes the bytes, and a later copy has to be recognised by the new ones.
            is_outdated = before.fingerprint and reading.fingerprint not in ("", before.fingerprint)
            return replace(before, fingerprint=reading.fingerprint) if is_outdated else before
        if copied and reading.fingerprint and reading.fingerprint == before.fingerprint:
            return replace(before, stamps=(*before.stamps, reading.stamp))
    identity = digest(name, reading.stamp)
    return Sighting(stamps=(reading.stamp,), fingerprint="", identity=identity, time=reading.mtime_ns / 1e9)


def count_new_saves(
    checkpoints: Iterable[Checkpoint],
    fingerprints: Mapping[str, str],
    sightings: dict[str, Sighting],
    highest: int,
) -> None:
    """Give an ordinal and a fingerprint to each sighting in `fingerprints` whose save is now complete."""
    new = [each for each in checkpoints if each.name in fingerprints]
    for checkpoint in new:
        if checkpoint.state is State.COMPLETE:
            highest += 1
            fingerprint = fingerprints[checkpoint.name] or checkpoint.stamp
            sightings[checkpoint.name] = replace(
                sightings[checkpoint.name], ordinal=highest, fingerprint=fingerprint
            )
    # An unfinished save carries the count, in case the trainer has already removed all the others.
    for checkpoint in new:
        if checkpoint.state is not State.COMPLETE:
            sightings[checkpoint.name] = replace(sightings[checkpoint.name], ordinal=highest)


def find_rewinds(checkpoints: Sequence[Checkpoint]) -> dict[str, float]:
    """For each checkpoint that a restart at a lower step left behind, the time of that restart's save.

    The checkpoints come in step order.
    """
    checkpoints = [each for each in checkpoints if each.state is not State.UNREADABLE]
    if all(lower.time <= higher.time for lower, higher in pairwise(checkpoints)):
        return {}
    by_time = sorted(checkpoints, key=lambda each: (each.time, each.step))
    left: dict[str, float] = {}
    # Heaps with the highest step on top: all earlier saves, and those at least the gap older.
    earlier: list[tuple[int, str]] = []
    much_earlier: list[tuple[int, str]] = []
    aged = 0
    for checkpoint in by_time:
        while by_time[aged].time < checkpoint.time - REWIND_GAP:
            heapq.heappush(much_earlier, (-by_time[aged].step, by_time[aged].name))
            aged += 1
        while much_earlier and much_earlier[0][1] in left:
            heapq.heappop(much_earlier)
        if checkpoint.state is State.COMPLETE and much_earlier and -much_earlier[0][0] > checkpoint.step:
            while earlier and -earlier[0][0] >= checkpoint.step:
                left[heapq.heappop(earlier)[1]] = checkpoint.time
        heapq.heappush(earlier, (-checkpoint.step, checkpoint.name))
    return left
