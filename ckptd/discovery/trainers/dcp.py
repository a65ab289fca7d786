"""`torch.distributed.checkpoint`. Its format knows when a save is whole, and the logs are the user's own."""

from collections.abc import Collection

from ckptd.discovery.trainers.base import Trainer
from ckptd.formats.ranks import has_rank_file


class DistributedCheckpoint(Trainer):
    name = "torch distributed checkpoint"

    def marks(self, name: str, entries: Collection[str]) -> bool:
        return has_rank_file(entries, "dcp")
