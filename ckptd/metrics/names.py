"""What the name of a column, key or tag says about its numbers."""

import re
from functools import lru_cache
from typing import Literal

from ckptd.model.errors import UsageError
from ckptd.model.metric import Metric

ColumnRole = Literal["step", "epoch", "clock", "label", "split", "other", "score"]

SPLIT = "train(?:ing)?|val(?:id(?:ation)?)?|eval(?:uation)?|dev|test"
# If a row has several step counters, the one that comes first here is used.
_STEPS: tuple[str, ...]
_STEPS = ("globalstep", "globalsteps", "numupdates", "step", "steps", "iteration", "iterations", "iter")
_STEPS += ("iters", "itr", "it", "update", "updates", "nupdates", "trainstep", "trainingstep", "currentsteps")
_EPOCHS = ("epoch", "epochs", "ep", "currentepoch", "epochnum", "epochid", "epochidx")
_CLOCKS = {"time", "timestamp", "walltime", "elapsed", "runtime", "duration", "date", "eta", "second"}
_CLOCKS |= {"seconds", "sec", "secs"}
_LABELS = {"checkpoint", "ckpt", "file", "filename", "path", "model", "name", "checkpointpath", "modelpath"}
_SPLITS = {"split", "phase", "mode", "stage", "set", "subset", "dataset"}
_OTHERS = {"", "index", "idx", "batch", "batchidx", "unnamed0", "seed", "rank", "totalcount", "checkpointnum"}
_OTHERS |= {"savecounter", "version", "totalsteps", "totalflos"}


def words_of(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@lru_cache(maxsize=4096)
def role_of(name: str) -> tuple[ColumnRole, int]:
    """What the name stands for, and its rank among the names for that."""
    plain = re.sub(r"[\W_]", "", name.rpartition("/")[2]).lower()
    if plain in _STEPS:
        return "step", _STEPS.index(plain)
    if plain in _EPOCHS:
        return "epoch", _EPOCHS.index(plain)
    if plain in _LABELS:
        return "label", 0
    if plain in _SPLITS:
        return "split", 0
    if names_a_score(name):
        return "score", 0
    if _CLOCKS.intersection(words_of(name)):
        return "clock", 0
    return "other" if plain in _OTHERS else "score", 0


@lru_cache(maxsize=4096)
def names_a_score(name: str) -> bool:
    """The name holds a word that is known from scores, such as loss or acc."""
    try:
        Metric.parse(name)
    except UsageError:
        return bool({"score", "metric", "map", "top"}.intersection(words_of(name)))
    return True


@lru_cache(maxsize=4096)
def is_running_best(name: str) -> bool:
    return any(
        re.fullmatch(r"best.*|lowest|highest|(max|min)(acc|loss|err|val|score).*", word)
        for word in words_of(name)
    ) or bool(re.search(r"(?i)(^|/)(max|min)_", name))
