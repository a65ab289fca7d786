"""What `ckptd verify` has found. It has a file of its own, since only the run's daemon writes the facts."""

from collections.abc import Iterable, Mapping

from ckptd.model.health import Health
from ckptd.model.layout import STATE
from ckptd.model.run import Checkpoint
from ckptd.model.stored import Verified
from ckptd.store.files import locks, records
from ckptd.store.files.directory import Directory

VERIFIED = f"{STATE}/verified.json"


def key_of(checkpoint: Checkpoint) -> str:
    """The name is part of it, since a later save may have an earlier one's stamp."""
    return f"{checkpoint.stamp} {checkpoint.name}"


def by_stamp(found: Mapping[str, Health], checkpoints: Iterable[Checkpoint]) -> dict[str, Health]:
    return {each.stamp: found[key] for each in checkpoints if (key := key_of(each)) in found} if found else {}


def read(run: Directory) -> dict[str, Health]:
    found = records.read(run, VERIFIED, Verified)
    return found.health if found else {}


def add(run: Directory, health: Mapping[str, Health], saves: Iterable[Checkpoint]) -> None:
    """`saves` are all that the run holds now. What was found of others is dropped."""
    keys = set(map(key_of, saves))
    with locks.editing(run):
        kept = {key: each for key, each in read(run).items() if key in keys}
        records.write(run, VERIFIED, Verified(health=kept | dict(health)))
