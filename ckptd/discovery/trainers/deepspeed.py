"""DeepSpeed's `save_checkpoint`: a directory for each tag, and `latest`."""

from collections.abc import Collection, Iterable

from ckptd.discovery.trainers.base import Need, View, read_text
from ckptd.discovery.trainers.pointer import PointerTrainer
from ckptd.formats.ranks import has_rank_file


class DeepSpeed(PointerTrainer):
    name = "DeepSpeed"
    pointer = "latest"

    def marks(self, name: str, entries: Collection[str]) -> bool:
        # Under Lightning each save is a whole DeepSpeed directory, with the one tag "checkpoint".
        is_nested = name.endswith(".ckpt") and "checkpoint" in entries
        return is_nested or has_rank_file(entries, "deepspeed")

    def needed(self, view: View) -> Iterable[Need]:
        yield from super().needed(view)
        # A job that loads universal checkpoints resumes from this pointer instead.
        for place in view.places:
            found = view.records.read(f"{place}latest_universal", read_text)
            if found and (name := f"{place}{found[0]}") in view.saves:
                yield name, "named in `latest_universal`"
