"""Orbax's `CheckpointManager`, and its checkpointers on their own."""

import re
from collections.abc import Collection

from ckptd.discovery.trainers.base import InspectedSave, Trainer
from ckptd.formats.orbax import ORBAX_RECORD, ORBAX_TREE


class Orbax(Trainer):
    name = "Orbax"
    rotation_setting = "max_to_keep=None"
    tolerates_missing = True

    def marks(self, name: str, entries: Collection[str]) -> bool:
        # A manager's saves have items. A single tree in `3/` may be the result of a seed.
        is_step = ORBAX_TREE not in entries or re.fullmatch(r"0[0-9]{3,}|[0-9]{2,}00", name) is not None
        return ORBAX_RECORD in entries and is_step

    def wrote(self, save: InspectedSave) -> bool:
        return ORBAX_RECORD in save.entries
