"""Megatron-LM: `iter_0001000/`, and a tracker file that holds the iteration."""

import re
from collections.abc import Collection

from ckptd.discovery.trainers.base import InspectedSave
from ckptd.discovery.trainers.ranks import RankTrainer
from ckptd.formats.ranks import MEGATRON_FILES, has_rank_file

_NAME = re.compile(r"iter_\d{7,}")


class Megatron(RankTrainer):
    name = "Megatron"
    rotation_setting = "no --save-retain-interval"
    tolerates_missing = True
    pointer = "latest_checkpointed_iteration.txt"

    def marks(self, name: str, entries: Collection[str]) -> bool:
        is_named = _NAME.fullmatch(name) is not None
        return is_named and (has_rank_file(entries, "megatron") or not MEGATRON_FILES.isdisjoint(entries))

    def wrote(self, save: InspectedSave) -> bool:
        # `metadata.json` comes last, and `torch_dcp` and `fsdp_dtensor` saves have no file of their own.
        is_named = bool(save.entries) and _NAME.fullmatch(save.name) is not None
        return super().wrote(save) or (is_named and save.path.with_name(self.pointer).exists())

    def is_named(self, pointed: str, name: str, step: int) -> bool:
        return pointed == str(step)
