"""SpeechBrain's `Checkpointer`: a directory that is named by its time, with a file for each object."""

import re
from collections.abc import Collection

from ckptd.discovery.trainers.base import InspectedSave, Notes, Trainer, read_text
from ckptd.model.errors import DamagedError

_DATED = re.compile(r"CKPT\+\d{4}-\d\d-\d\d\+\d\d-\d\d-\d\d\+\d+")
_RECORD = "CKPT.yaml"


class SpeechBrain(Trainer):
    name = "SpeechBrain"
    rotation_setting = "save_checkpoint in place of save_and_keep_only"
    tolerates_missing = True

    def stepless_key(self, name: str) -> str:
        return "CKPT+*" if _DATED.fullmatch(name) else ""

    def marks(self, name: str, entries: Collection[str]) -> bool:
        return bool(self.stepless_key(name))

    def notes(self, save: InspectedSave) -> Notes:
        record = _text(save, _RECORD)
        time = _number(record, "unixtime: ")
        if time is None:
            raise DamagedError(f"its {_RECORD} is missing or cut short")
        counter = _text(save, "counter.ckpt") or _text(save, "epoch_counter.ckpt")
        epoch, step = (
            _number(counter, "(?:current_epoch: )?"),
            _number(_text(save, "brain.ckpt"), "optimizer_step: "),
        )
        is_mid_epoch = "end-of-epoch: false" in record
        if epoch is not None and not is_mid_epoch:
            progress = {"epoch": epoch}
        else:
            # A recipe that has its own `fit_batch` may leave the count of steps at zero.
            progress = {"step": step} if step else {"": time}
        # It rotates the saves within an epoch apart from the others, and they have no scores.
        return Notes(progress=progress, kind="mid-epoch" * is_mid_epoch, scores_final=is_mid_epoch)


def _text(save: InspectedSave, name: str) -> str:
    return read_text(save.path / name) if name in save.entries else ""


def _number(text: str, before: str) -> int | None:
    found = re.search(rf"^{before}([0-9]{{1,15}})(?:\.[0-9]+)?$", text, re.MULTILINE)
    return int(found[1]) if found else None
