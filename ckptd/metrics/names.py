"""What the name of a column, key or tag says about its numbers."""

import re
from functools import lru_cache
from typing import Literal

from ckptd.model.metric import names_a_measure

# A "group" tells apart things that are measured side by side, and a "part" numbers the pieces of one score.
ColumnRole = Literal["step", "epoch", "clock", "label", "split", "group", "part", "other", "score"]

SPLIT = "train(?:ing)?|val(?:id(?:ation)?)?|eval(?:uation)?|dev|test"
GROUP = "seed|fold|trial|run|head|task|dataloader|loader|class|member|agent|model|exit|branch"
_PHASES = {
    "train": "train(?:ing)?",
    "val": "val(?:id(?:at(?:ion|e|ed|ing))?)?|eval(?:uat(?:ion|e|ed|ing))?|dev(?:elopment)?|h[eo]ld-?out",
    "test": "test(?:ing)?",
}
PHASE = "|".join(_PHASES.values())
# If a row has several step counters, the one that comes first here is its step.
_STEPS: tuple[str, ...]
_STEPS = ("globalstep", "globalsteps", "numupdates", "step", "steps", "iteration", "iterations", "iter")
_STEPS += ("iters", "itr", "it", "update", "updates", "nupdates", "trainstep", "trainingstep", "currentsteps")
_EPOCHS = ("epoch", "epochs", "ep", "currentepoch", "epochnum", "epochid", "epochidx")
_QUALIFIED_COUNTER = re.compile(
    rf"(?:num|n|global|cur|curr|current|train|completed|optim|optimizer|micro|env|(?:{SPLIT})num)?"
    r"(?:(epoch)|step|iter|iteration|update|(?:total)?timestep)s?(?:num|number|count|idx|id|no|done)?"
)
_CLOCKS = {"time", "timestamp", "walltime", "elapsed", "runtime", "duration", "date", "eta", "second"}
_CLOCKS |= {"seconds", "sec", "secs"}
_LABELS = {"checkpoint", "ckpt", "file", "filename", "path", "model", "name", "checkpointpath", "modelpath"}
_SPLITS = {"split", "phase", "mode", "stage", "set", "subset", "dataset"}
_PARTS = {"batch", "batchidx", "batchid", "rank", "localrank", "gpu", "worker"}
_OTHERS = {"", "index", "idx", "unnamed0", "totalcount", "checkpointnum", "savecounter", "version"}
_OTHERS |= {"totalsteps", "totalflos", "numepochs", "nepochs", "host", "hostname", "node", "device", "pid"}
_OTHERS |= {"status", "note", "notes", "comment", "message", "msg", "level"}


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
    if plain not in _OTHERS and (counter := _QUALIFIED_COUNTER.fullmatch(plain)):
        return "epoch" if counter[1] else "step", len(_STEPS)
    if plain in _LABELS:
        return "label", 0
    if plain in _SPLITS:
        return "split", 0
    if plain in _PARTS:
        return "part", 0
    if re.fullmatch(rf"(?:{GROUP})(?:id|idx|index|no|num)?", plain):
        return "group", 0
    if names_a_score(name):
        return "score", 0
    if _CLOCKS.intersection(words_of(name)):
        return "clock", 0
    return "other" if plain in _OTHERS else "score", 0


@lru_cache(maxsize=4096)
def names_a_score(name: str) -> bool:
    """The name holds a word that is known from scores, such as loss or acc."""
    return names_a_measure(name) or bool({"score", "metric", "top"}.intersection(words_of(name)))


@lru_cache(maxsize=4096)
def phase_of(word: str) -> str:
    """ "train", "val" or "test" for any spelling of one of these, or else nothing."""
    return next((phase for phase, words in _PHASES.items() if re.fullmatch(words, word.lower())), "")


@lru_cache(maxsize=4096)
def split_phase(name: str) -> tuple[str, str]:
    """The phase that a metric's name gives, as in `valid_loss` or `Loss/test`, and the rest of the name."""
    if (found := re.fullmatch(r"([A-Za-z]+)[\W_](.+)", name)) and phase_of(found[1]):
        return phase_of(found[1]), found[2]
    if (found := re.fullmatch(r"(.+)[\W_]([A-Za-z]+)", name)) and phase_of(found[2]):
        return phase_of(found[2]), found[1]
    return "", name


@lru_cache(maxsize=4096)
def is_running_best(name: str) -> bool:
    return any(
        re.fullmatch(r"best.*|lowest|highest|(max|min)(acc|loss|err|val|score).*", word)
        for word in words_of(name)
    ) or bool(re.search(r"(?i)(^|/)(max|min)_", name))
