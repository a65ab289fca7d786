"""DeepSpeed's `save_checkpoint`: a directory for each tag, and `latest`."""

from collections.abc import Collection

from ckptd.discovery.trainers.ranks import RankTrainer
from ckptd.formats.ranks import has_rank_file


class DeepSpeed(RankTrainer):
    name = "DeepSpeed"
    # Its format says for itself which saves can be averaged.
    not_averaged = ""
    pointer = "latest"
    # It copies these scripts into each run, and their help names `global_step1` as an example.
    indexes = ("zero_to_fp32.py", "zero_to_torch.py")

    def marks(self, name: str, entries: Collection[str]) -> bool:
        # Under Lightning each save is a whole DeepSpeed directory, with the one tag "checkpoint".
        is_nested = name.endswith(".ckpt") and "checkpoint" in entries
        return is_nested or has_rank_file(entries, "deepspeed")
