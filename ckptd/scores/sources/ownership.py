"""Which series a log is about, where several trainings or models share a directory."""

import os
import re
from collections.abc import Collection, Iterable
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path

from ckptd.logs.names import role_of
from ckptd.model.vocabulary import (
    TENSOR_SUFFIXES,
    holds_checkpoints,
    is_alias,
    names_a_score,
    phase_of,
    word_set,
)
from ckptd.system.disk import cached_by_directory, list_directory

# These words are in the names of saves and of logs alike, and say nothing about whose they are.
_COMMON = word_set("net state log logs metrics version v rank out csv json txt")
# Saves that differ in the number after one of these words come from different trainings.
_TRAINING = re.compile(r"(seed|fold|trial|run|exp|rep|lr)=.*")
_TOKEN = re.compile(r"([a-z]+)(?:[-_=]?(\d{1,30}(?:\.\d+|e-\d+)?))?|(\d{1,30})")
_NOISE = re.compile(
    r"version_\d+|tfevents.*|\d{4}-\d\d-\d\d[-_t:.\d]*|\d\d_\d\d-\d\d-\d\d|\.\d{1,3}(?:\.log)?$"
)


class Whose(Enum):
    OWN = auto()
    SHARED = auto()
    OTHER = auto()
    # It is of one of several trainings, and does not say of which.
    UNKNOWN = auto()


@lru_cache(maxsize=4096)
def marks_in(text: str) -> frozenset[str]:
    """The words and numbers of a name that may say whose it is: `seed_01` gives seed, 1 and seed=1."""
    marks = set()
    for word, digits, bare in _TOKEN.findall(_NOISE.sub(" ", text.lower())):
        if word and (names_a_score(word + digits) or role_of(word)[0] in ("step", "epoch")):
            continue
        number = (digits or bare) and f"{float(digits or bare):.15g}"
        is_telling = word and not (word in _COMMON or _is_general(word))
        marks |= {word if is_telling else "", number, f"{word}={number}" if word and number else ""}
    return frozenset(marks - {""})


def _is_general(word: str) -> bool:
    return bool(phase_of(word)) or holds_checkpoints(word) or is_alias(word) or f".{word}" in TENSOR_SUFFIXES


def _trainings(marks: Iterable[str]) -> dict[str, str]:
    return {found[1]: mark for mark in marks if (found := _TRAINING.fullmatch(mark))}


def _is_of_another_training(own: Collection[str], marks: Collection[str]) -> bool:
    named = _trainings(marks)
    return any(word in named and mark not in marks for word, mark in _trainings(own).items())


class Ownership:
    """Judges logs for one series, by the marks that their names share with its name and its neighbours'."""

    def __init__(self, run: Path, key: str, keys: Collection[str]) -> None:
        self._run = run
        self._own = marks_in(key)
        self._others = [marks_in(each) for each in keys if each != key]

    def of(self, path: Path, tags: Iterable[str] = ()) -> Whose:
        """`tags` are the words that each of the rows in question has."""
        relative = os.path.relpath(path, self._run)
        marks = marks_in(relative).union(*map(marks_in, tags))
        found = self._own & marks
        if any(other & marks > found for other in self._others) or _is_of_another_training(self._own, marks):
            return Whose.OTHER
        if relative.startswith("../") and self._is_of_another_run(relative, marks):
            return Whose.OTHER
        if any(
            other & marks == found and _is_of_another_training(self._own, other) for other in self._others
        ):
            return Whose.UNKNOWN
        return Whose.OWN if any(found - other for other in self._others) else Whose.SHARED

    def _is_of_another_run(self, relative: str, marks: frozenset[str]) -> bool:
        """A log outside the run may be named after a directory beside the run."""
        own = marks_in(self._run.name)
        if _is_of_another_training(own, marks):
            return True
        if own <= marks or not relative.startswith("../../"):
            return False
        return any(
            own & marks < theirs <= marks for theirs in map(marks_in, directories_in(self._run.parent))
        )


_listed = cached_by_directory(lambda directory: sorted(list_directory(directory).directories))


def directories_in(directory: Path) -> list[str]:
    try:
        return _listed(str(directory))
    except OSError:
        return []
