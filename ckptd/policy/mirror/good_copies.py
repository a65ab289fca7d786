"""Where a damaged checkpoint can be had again."""

from ckptd.model.context import Context
from ckptd.model.layout import PINNED_COPIES
from ckptd.model.run import Checkpoint, Run, stamp_of


def good_copy(run: Run, context: Context, checkpoint: Checkpoint) -> str:
    """Its copy in the mirror, in the archive or of its pin. Empty if it has none."""
    facts = context.facts
    pinned = (
        str(run.locate(f"{PINNED_COPIES}/{copy.id}/files/{copy.path}"))
        for copy in context.pin_copies
        if (copy.name, copy.stamp) == (checkpoint.name, stamp_of(checkpoint.files))
    )
    mirrored = facts.mirror.copy_of(checkpoint.identity) if facts.mirror else ""
    return mirrored or facts.archived.get(checkpoint.identity) or next(pinned, "")
