"""The scores that are stored with a checkpoint. These records are stored: only add fields."""

from msgspec import Struct


class StoredScores(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Scores once matched from a log, which outlive it."""

    values: dict[str, float] = {}
