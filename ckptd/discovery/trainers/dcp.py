"""`torch.distributed.checkpoint`. Its format knows when a save is whole, and the logs are the user's own."""

from collections.abc import Collection

from ckptd.discovery.trainers.base import Trainer


class DistributedCheckpoint(Trainer):
    name = "torch distributed checkpoint"

    def marks(self, name: str, entries: Collection[str]) -> bool:
        return any(entry.endswith(".distcp") for entry in entries)
