"""What discovery remembers of a checkpoint between scans. These records are stored: only add fields."""

from msgspec import Struct

from ckptd.model.scores import StoredScores


class Chain(Struct, frozen=True, array_like=True):
    """Successive saves, none of which has weights that are unrelated to those of the one before."""

    first_step: int
    # The save before the first is unrelated to it.
    follows_break: bool = False
    # Two neighbours up to this save, in this chain or an earlier one, were seen to be related.
    has_related: bool = False
    # The files were seen to be one training's, which those that pruning leaves may be too few to show.
    is_series: bool = False


class Sighting(Struct, frozen=True, kw_only=True, omit_defaults=True):
    # Stamps under which this is the same save: the one first seen, and those of ckptd's own making.
    stamps: tuple[str, ...]
    # A hash of samples of the weights' bytes. It recognises the save after a copy that lost the times.
    fingerprint: str
    identity: str
    time: float
    ordinal: int = 0
    # The time of the rewind that left it behind, or 0. Stored, since the evidence is removed in time.
    superseded_at: float = 0.0
    scores: StoredScores | None = None
    # None until its weights have been compared with its neighbour's.
    chain: Chain | None = None
    # Whether a user copied it from another series to set it aside. None while nothing shows either.
    is_copy: bool | None = None
    # The older save that had its name, until a further save shows that a trainer wrote over that one.
    overwrote: "Sighting | None" = None


class Arrival(Struct, frozen=True, array_like=True, gc=False):
    """A save that became complete."""

    name: str
    step: int
    time: float
    size: int
    fingerprint: str = ""


class Rewind(Struct, frozen=True, array_like=True):
    """The first save of a training that went back to a lower step."""

    step: int
    time: float

    def leaves(self, step: int, time: float) -> bool:
        """Whether it leaves behind a save with this step and time."""
        return time < self.time and step >= self.step


class History(Struct, frozen=True):
    """The latest arrivals and rewinds of a series, oldest first. They outlive its files."""

    arrivals: tuple[Arrival, ...] = ()
    rewinds: tuple[Rewind, ...] = ()
