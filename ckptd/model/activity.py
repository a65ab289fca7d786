"""Whether a run is live, stalled or ended, as `policy.activity` finds it."""

from typing import Literal

from msgspec import Struct

from ckptd.model.run import Checkpoint

Sign = Literal["marker", "trainer", "idle_for"]
# By default a run has stalled after this many of its gaps between saves, and no sooner than this.
_STALL_GAPS, MIN_STALL = 3, 600.0
# It may be waiting in a queue, so it counts as live for longer. These are the bounds.
_LIVE_FOR_AT_LEAST, _ONE_SAVE_LIVE_FOR, _LIVE_FOR_AT_MOST = 3600.0, 86400.0, 7 * 86400.0


class Activity(Struct, frozen=True, kw_only=True):
    # The time of its newest save.
    newest: float = 0.0
    # What shows that it has ended. With nothing here it is live or stalled.
    ended_by: frozenset[Sign] = frozenset()
    # When `idle_for` ends it.
    idle_at: float | None = None
    # The newest save of a series, and the time since the one before it, if there is one.
    last: Checkpoint | None = None
    gap: float | None = None

    @property
    def is_done(self) -> bool:
        """The user's `done` table says that it has ended. A trainer's record alone changes no rule."""
        return bool(self.ended_by - {"trainer"})

    @property
    def live_for(self) -> float:
        """For how long after a save the next one is expected."""
        if self.gap is None:
            return _ONE_SAVE_LIVE_FOR
        return min(max(_LIVE_FOR_AT_LEAST, _STALL_GAPS * self.gap), _LIVE_FOR_AT_MOST)

    @property
    def live_until(self) -> float:
        return self.newest + self.live_for

    def stalls_at(self, stalled_after: float | None) -> float | None:
        """None for a run that has ended, or whose one save says nothing of its pace."""
        if stalled_after is None and self.gap is not None:
            stalled_after = max(MIN_STALL, _STALL_GAPS * self.gap)
        return (
            None if self.ended_by or not self.last or stalled_after is None else self.newest + stalled_after
        )
