"""What should happen in a run's mirror, and why."""

from typing import Literal

from msgspec import Struct

from ckptd.model.copies import Copy


class CopyDecision(Struct, frozen=True, gc=False):
    # One that is still to be uploaded has no id.
    copy: Copy
    action: Literal["keep", "upload", "remove"]
    reasons: tuple[str, ...]


class MirrorPlan(Struct, frozen=True, kw_only=True):
    # The run's prefix.
    location: str
    # Checkpoints in step order, then averages. The copies of other runs are not among them.
    decisions: tuple[CopyDecision, ...] = ()
    # By name: why a save has no copy and gets none. Those in `lacking` may be sound.
    left_out: dict[str, str] = {}
    lacking: tuple[str, ...] = ()
    # Of the copy that training would resume from.
    newest_step: int | None = None
    # When the mirror was last looked at, and why the last attempt since then failed.
    checked_at: float | None = None
    error: str = ""

    @property
    def waiting(self) -> list[Copy]:
        """What the mirror wants and does not have yet."""
        return [each.copy for each in self.decisions if each.action == "upload"]

    def behind_for(self, now: float) -> float:
        """How long the oldest save has waited that is newer than all in the mirror."""
        copied = (each.copy for each in self.decisions if each.action != "upload")
        newest = max((each.time for each in copied if each.kind == "checkpoint"), default=0.0)
        return max(0.0, now - min((each.time for each in self.waiting if each.time > newest), default=now))
