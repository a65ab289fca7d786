"""Megatron-LM: `iter_0001000/`, and a tracker file that holds the iteration."""

import re
from collections.abc import Collection

from ckptd.discovery.trainers.pointer import PointerTrainer


class Megatron(PointerTrainer):
    name = "Megatron"
    pointer = "latest_checkpointed_iteration.txt"

    def marks(self, name: str, entries: Collection[str]) -> bool:
        is_named = re.fullmatch(r"iter_\d{7,}", name) is not None
        return is_named and any(entry.startswith("mp_rank_") or entry == "common.pt" for entry in entries)

    def is_named(self, pointed: str, name: str, step: int) -> bool:
        return pointed == str(step)
