"""What a worker found when it read a checkpoint. This record is stored: only add fields."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

NonFinite = Literal["nan", "inf", "-inf"]


class Health(Struct, frozen=True, kw_only=True, omit_defaults=True):
    # The optimizer's bytes were checked too.
    full: bool = False
    # How many floating-point weight tensors were read.
    tensors: int = 0
    # The worst value in each weight tensor that is not finite: NaN, then infinity, then minus infinity.
    non_finite: dict[str, NonFinite] = {}
    # A checksum that failed, or other proof that the bytes are wrong.
    damage: str = ""
    # Why training cannot resume from it, whatever its weights are like: a failed checksum or a NaN.
    optimizer_damage: str = ""
    # The check was limited in size, so it can show that the checkpoint is bad but not that it is sound.
    quick: bool = False
    # Why only the structure was checked, if so.
    unread: str = ""
    # Of the weights' tensors and, after a full check, of the optimizer's. Each is two hashes and a dash:
    # of which tensors were read, and of their bytes. It is empty if nothing was read whole.
    checksum: str = ""
    optimizer_checksum: str = ""
    # When it was read, and the latest change time of its files then.
    checked_at: float = 0.0
    ctime_ns: int = 0


def contradicts(checksum: str, earlier: str) -> bool:
    """Whether the same tensors had other bytes. Under another `weights_key` they are not the same tensors."""
    return checksum != earlier and checksum.partition("-")[0] == earlier.partition("-")[0]


def after(earlier: Health | None, health: Health) -> Health:
    """A later check of the same files. Where it is damaged, the earlier checksums stay for the next one."""
    if earlier is None:
        return health
    if contradicts(health.checksum, earlier.checksum):
        health = replace(health, damage="its weights have changed since they were first read")
    if contradicts(health.optimizer_checksum, earlier.optimizer_checksum):
        health = replace(health, optimizer_damage="its optimizer state has changed since it was first read")
    if health.damage or health.optimizer_damage:
        return replace(
            health,
            checksum=earlier.checksum or health.checksum * (not health.damage),
            optimizer_checksum=earlier.optimizer_checksum,
        )
    if health.full or earlier.damage:
        return health
    # Only the weights were read, so what is known of the optimizer stands, and is as old as it was.
    health = replace(
        health, optimizer_damage=earlier.optimizer_damage, optimizer_checksum=earlier.optimizer_checksum
    )
    is_untouched = earlier.full and health.ctime_ns == earlier.ctime_ns
    return replace(health, full=True, checked_at=earlier.checked_at) if is_untouched else health


def latest_of(first: dict[str, Health], second: dict[str, Health]) -> dict[str, Health]:
    """Of two checks under the same key, the later counts."""
    later = {key: each for key, each in second.items() if each.checked_at >= first.get(key, each).checked_at}
    return first | later
