"""What discovery remembers of a checkpoint between scans. These records are stored: only add fields."""

from msgspec import Struct

from ckptd.model.scores import StoredScores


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
