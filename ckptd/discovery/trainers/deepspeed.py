"""DeepSpeed's `save_checkpoint`: a directory for each tag, and `latest`."""

from collections.abc import Collection

from ckptd.discovery.trainers.pointer import PointerTrainer


class DeepSpeed(PointerTrainer):
    name = "DeepSpeed"
    pointer = "latest"

    def marks(self, name: str, entries: Collection[str]) -> bool:
        # Under Lightning each save is a whole DeepSpeed directory, with the one tag "checkpoint".
        is_nested = name.endswith(".ckpt") and "checkpoint" in entries
        return is_nested or any(entry.endswith(("model_states.pt", "_optim_states.pt")) for entry in entries)
