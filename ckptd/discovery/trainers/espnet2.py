"""ESPnet2's trainers, each of which ends by averaging its best saves and fails if one is gone.

Its own trainer writes `3epoch.pth`, and the scores of every epoch into `checkpoint.pth`. Under DeepSpeed it
writes `checkpoint_3/3/`, with the scores inside. Under Lightning it writes `epoch3_step40_METRIC.ckpt`,
as ESPnet3 does.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ckptd.discovery.trainers.base import (
    MAX_POINTER_BYTES,
    InspectedSave,
    Need,
    Notes,
    RunView,
    Trainer,
    best_of,
    entries_at,
)
from ckptd.discovery.trainers.lightning import Lightning
from ckptd.formats import read_tree
from ckptd.formats.pytorch.fields import Fields
from ckptd.formats.pytorch.index import TensorIndex
from ckptd.model.errors import DamagedError, UnsupportedError
from ckptd.model.metric import Metric
from ckptd.model.run import Checkpoint, State
from ckptd.scores.clues import Clues
from ckptd.system.disk import read_record

_SETTINGS = re.compile(rb"^(?:keep_nbest_models|best_model_criterion):.*\n?(?:[- ].*\n?)*", re.MULTILINE)
_MAX_SETTINGS_BYTES = 16 << 10


class _Config(msgspec.Struct):
    keep_nbest_models: int | list[int]
    best_model_criterion: tuple[tuple[str, str, str], ...] = (
        ("train", "loss", "min"),
        ("valid", "loss", "min"),
        ("train", "acc", "max"),
        ("valid", "acc", "max"),
    )


class Espnet2(Trainer):
    name = "ESPnet2"
    rotation_setting = "a larger keep_nbest_models"
    tolerates_missing = True

    def marks(self, name: str, entries: Collection[str]) -> bool:
        return (
            name.startswith("checkpoint_")
            and name.removeprefix("checkpoint_") in entries
            and "latest" in entries
        )

    def wrote(self, save: InspectedSave) -> bool:
        is_named = re.fullmatch(r"[0-9]{1,9}epoch\.pth", save.name) or self.marks(save.name, save.entries)
        return bool(is_named) and any(
            save.path.with_name(name).exists() for name in ("config.yaml", "latest.pth")
        )

    def notes(self, save: InspectedSave) -> Notes:
        epoch = re.search(r"[0-9]{1,9}", save.name)
        return Notes(row={"epoch": int(epoch[0])} if epoch else {})

    def correct_clues(self, view: RunView, clues: dict[str, Clues]) -> None:
        for place in view.places:
            reported = _reported(view, place)
            for checkpoint in view.live_in(place):
                if checkpoint.step in reported:
                    clues[checkpoint.name] = replace(
                        clues[checkpoint.name], own_scores=reported[checkpoint.step]
                    )

    def needed(self, view: RunView) -> Iterable[Need]:
        for place in view.places:
            found = view.records.read(f"{place}config.yaml", _read_config)
            if found and found[0]:
                yield from _n_best(found[0], view.live_in(place), _reported(view, place))


class EspnetLightning(Lightning):
    """Its best saves hold weights alone, so none has the list of them. Lightning removes all the others."""

    name = "ESPnet with Lightning"
    rotation_setting = "a larger count in best_model_criterion"

    def wrote(self, save: InspectedSave) -> bool:
        return re.fullmatch(r"epoch\d+_step\d+_(?:valid|train)\..+\.ckpt", save.name) is not None

    def needed(self, view: RunView) -> Iterable[Need]:
        return [(name, "among the best that ESPnet averages") for name in view.saves]


def _n_best(config: _Config, live: list[Checkpoint], reported: dict[int, dict[str, float]]) -> Iterator[Need]:
    counts = config.keep_nbest_models
    count = counts if isinstance(counts, int) else max(counts, default=1)
    scores = {each.name: reported.get(each.step) or each.metrics for each in live}
    yield from ((name, "ESPnet2 may count it among its best") for name in scores if not scores[name])
    for phase, key, mode in config.best_model_criterion:
        metric = Metric(f"{phase}.{key}", mode == "max")
        yield from (
            (name, f"among ESPnet2's {count} best by {metric.name}")
            for name in best_of(scores, metric, count)
        )


def _reported(view: RunView, place: str) -> dict[int, dict[str, float]]:
    whole = [each for each in view.live_in(place) if each.state is State.COMPLETE]
    path = f"{place}checkpoint.pth"
    if whole and not whole[-1].name.endswith(".pth"):
        path = f"{whole[-1].name}/{whole[-1].step}/mp_rank_00_model_states.pt"
    found = view.records.read(path, _read_reporter)
    return (found[0] if found else None) or {}


def _read_reporter(path: Path) -> dict[int, dict[str, float]]:
    try:
        stats = entries_at(read_tree(path), "reporter", "stats")
    except UnsupportedError:
        return {}
    return {epoch: _numbers(phases) for epoch, phases in stats.items() if isinstance(epoch, int)}


def _numbers(phases: object) -> dict[str, float]:
    numbers = Fields(phases, TensorIndex(phases, ()), lambda view: None).numbers
    return {key.replace("/", ".", 1): value for key, value in numbers.items() if "total_count" not in key}


def _read_config(path: Path) -> _Config | None:
    """The two settings, cut out first: the token list after them can take seconds to parse."""
    settings = b"".join(_SETTINGS.findall(read_record(path, MAX_POINTER_BYTES)))[:_MAX_SETTINGS_BYTES]
    try:
        return msgspec.yaml.decode(settings, type=_Config)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise DamagedError(str(error)) from None
