"""Trainers whose ranks each write files, and which name the save in a text file once all have finished."""

from collections.abc import Iterator

from ckptd.discovery.trainers.base import RunView, Trainer, read_text
from ckptd.formats.ranks import NOT_AVERAGED


class RankTrainer(Trainer):
    not_averaged = NOT_AVERAGED
    pointer: str

    def is_named(self, pointed: str, name: str, step: int) -> bool:
        return pointed == name

    def _pointers(self, view: RunView) -> Iterator[tuple[list[str], list[str], int]]:
        """For each pointer: the saves beside it, those of them that it names, and its time."""
        for place in view.places:
            if found := view.records.read(place + self.pointer, read_text):
                text, mtime_ns = found
                beside = [name for name in view.saves if name.rpartition("/")[0] == place.rstrip("/")]
                named = [
                    name
                    for name in beside
                    if self.is_named(text or "", name.removeprefix(place), view.saves[name][0])
                ]
                yield beside, named, mtime_ns

    def unfinished(self, view: RunView) -> dict[str, str]:
        return {
            name: f"`{self.pointer}` does not name it yet"
            for beside, named, mtime_ns in self._pointers(view)
            for name in beside
            if name not in named
            and view.saves[name][1] >= mtime_ns
            and all(view.saves[name][0] > view.saves[other][0] for other in named)
        }
