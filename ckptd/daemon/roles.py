"""What a daemon does with each of its runs, and whether that amounts to anything."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ckptd.model.errors import UsageError
from ckptd.model.text import counted

# "skipped" is a run that is another user's, cannot be read or is suspended. "conflict" is one that
# another daemon acts on under another policy. "undecided" is one whose lease is about to be tried again.
RoleKind = Literal["acting", "standing by", "conflict", "skipped", "undecided"]


class RunRole(NamedTuple):
    kind: RoleKind
    checkpoints: int = 0
    conflict: str = ""


def refuse_if_all_held(roles: Sequence[RunRole]) -> None:
    """A daemon whose policy applies nowhere must not look as if it did."""
    held = [each for each in roles if each.conflict]
    if held and all(each.kind in ("conflict", "skipped") for each in roles):
        more = f"; the same goes for {counted(len(held) - 1, 'more run')}" if held[1:] else ""
        raise UsageError(f"{held[0].conflict}{more}")
