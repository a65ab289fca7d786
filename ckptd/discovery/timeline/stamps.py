"""Keeps saves apart whose files have the same names, sizes and times.

`checkpoint-1/model.safetensors` and `checkpoint-2/model.safetensors` have one stamp after a copy that kept
only whole seconds, or none of the times. Health is stored by stamp, and one must not get the other's.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from ckptd.model.run import Checkpoint, Series, digest
from ckptd.model.sighting import Sighting


def with_own_stamps(series: Sequence[Series], sightings: Mapping[str, Sighting]) -> tuple[Series, ...]:
    """Checkpoints that share a stamp each get one that also depends on their name.

    One still shares it with a save that had it before it was slimmed.
    """
    counts = Counter([checkpoint.stamp for each in series for checkpoint in each.checkpoints])
    counts.update(shared_stamps(sightings) & counts.keys())
    if len(counts) == counts.total():
        return tuple(series)

    def own(one: Checkpoint) -> Checkpoint:
        return replace(one, stamp=digest(one.name, one.stamp)) if counts[one.stamp] > 1 else one

    return tuple(replace(each, checkpoints=tuple(map(own, each.checkpoints))) for each in series)


def shared_stamps(*scans: Mapping[str, Sighting]) -> set[str]:
    """The stamps that these scans saw on more than one save. What is stored under one may be of either."""
    names = defaultdict(set)
    for sightings in scans:
        for name, sighting in sightings.items():
            for stamp in sighting.stamps:
                names[stamp].add(name)
    return {stamp for stamp, found in names.items() if len(found) > 1}
