"""What `ckptd fetch` leaves in a run's state."""

from collections.abc import Mapping

from msgspec.structs import replace

from ckptd.model.layout import STATE
from ckptd.model.sighting import Sighting
from ckptd.model.stored import Fetched
from ckptd.store.files import locks, records
from ckptd.store.files.directory import Directory

FETCHED = f"{STATE}/fetched.json"


def read(run: Directory) -> Fetched | None:
    return records.read(run, FETCHED, Fetched)


def record(
    run: Directory,
    sightings: Mapping[str, Sighting],
    ancestors: Mapping[str, float],
    captured: dict[str, int],
    now: float,
) -> None:
    """Called before the checkpoints appear, so that a daemon never sees one without its record."""
    with locks.editing(run):
        before = read(run) or Fetched()
        present = {name: each for name, each in before.sightings.items() if run.status(name)}
        related = before.ancestors if before.ancestors.keys() & ancestors.keys() else {}
        merged = {
            name: max(related.get(name, 0.0), ancestors.get(name, 0.0)) for name in {*related, *ancestors}
        }
        records.write(
            run,
            FETCHED,
            Fetched(sightings=present | dict(sightings), at=now, ancestors=merged, captured=captured),
        )


def with_sightings(known: dict[str, Sighting], fetched: Fetched | None) -> dict[str, Sighting]:
    """What the run's daemon has seen comes first, unless that save had the name before the fetch."""
    if fetched is None:
        return known

    def chosen(name: str, sighting: Sighting) -> Sighting:
        own = known.get(name, sighting)
        if own.identity != sighting.identity:
            return sighting if own.time < fetched.at else own
        # The fetch has recognised the save under a new time.
        is_redated = sighting.stamps[-1:] and sighting.stamps[-1] not in own.stamps
        return replace(own, stamps=(*own.stamps, sighting.stamps[-1])) if is_redated else own

    return known | {name: chosen(name, each) for name, each in fetched.sightings.items()}
