"""Spares a scan from unpickling each save of a run.

The saves of one training usually have the same pickle but for a few numbers, such as the step and the loss.
So the last tree is kept, with the places of those numbers, and is given the next pickle's. A tree from here
is therefore valid only until the thread loads another.
"""

import re
import struct
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, TypeVar

from ckptd.formats.common.inert import InertObject
from ckptd.formats.common.recent import recent
from ckptd.formats.pytorch.containers import Unpickled, unpickle
from ckptd.formats.pytorch.views import is_tensor
from ckptd.model.errors import CkptdError

T = TypeVar("T")

_MAX_NUMBERS = 64
# An opcode that pushes a number, unless the next one would store or copy it.
_NUMBER = re.compile(rb"(?:G.{8}|K.|M..|J....)(?![qrp2\x94])", re.DOTALL)
_LONGEST_NUMBER = 9
_FLOAT = struct.Struct(">d")
# Probes stand in for the numbers, to show where in the tree each ends up. The last two bytes count them.
_PROBE = b"\x7f\x1c\x9e\x37\x79\xb9"


class _Pattern:
    """A pickle with gaps for numbers, and its tree."""

    def __init__(self, pieces: list[bytes], unpickled: Unpickled, slots: list[tuple[Any, Any]]) -> None:
        """There is a gap between any two `pieces`, and for each gap a container and a key in `slots`."""
        self.pieces, self.unpickled, self._slots = pieces, unpickled, slots
        self.size = sum(map(len, pieces))
        self.probes: list[float] = [container[key] for container, key in slots]
        self.numbers = self.probes
        self.derived: dict[Hashable, Any] = {}

    def put(self, numbers: list[float]) -> None:
        for (container, key), number in zip(self._slots, numbers, strict=True):
            container[key] = number

    def numbers_in(self, data: bytes) -> list[float] | None:
        """What this pickle has in the gaps, if it fits."""
        at, numbers = 0, []
        for piece in self.pieces[:-1]:
            if not (data.startswith(piece, at) and (found := _NUMBER.match(data, at + len(piece)))):
                return None
            at = found.end()
            numbers.append(found[0])
        return list(map(_value_of, numbers)) if data[at:] == self.pieces[-1] else None

    def fill(self, data: bytes) -> bool:
        """Make the tree that of this pickle, if it fits."""
        if (numbers := self.numbers_in(data)) is None:
            return False
        self.numbers = numbers
        self.put(numbers)
        return True

    def widened(self, data: bytes, load: Callable[[bytes], Unpickled]) -> "_Pattern | None":
        """The pattern with further gaps that this pickle fits too, if there is one."""
        pieces: list[bytes] = []
        at = 0
        for index, piece in enumerate(self.pieces):
            if index:
                if not (found := _NUMBER.match(data, at)):
                    return None
                at = found.end()
            while not data.startswith(piece, at):
                if len(pieces) >= _MAX_NUMBERS or not (gap := _first_gap(piece, data, at)):
                    return None
                pieces.append(piece[: gap[0].start()])
                piece, at = piece[gap[0].end() :], gap[1].end()
            pieces.append(piece)
            at += len(piece)
        return _probed(pieces, load) if at == len(data) else None


def _value_of(number: bytes) -> float:
    if number.startswith(b"G"):
        return float(_FLOAT.unpack_from(number, 1)[0])
    return int.from_bytes(number[1:], "little", signed=number.startswith(b"J"))


def _first_gap(piece: bytes, data: bytes, at: int) -> tuple[re.Match[bytes], re.Match[bytes]] | None:
    """What looks like a number in both, where they first differ. Only a probe shows whether it is one."""
    same, differs = 0, len(piece)
    while differs - same > 1:
        middle = (same + differs) // 2
        same, differs = (
            (middle, differs) if data.startswith(piece[same:middle], at + same) else (same, middle)
        )
    for start in range(max(0, same - _LONGEST_NUMBER + 1), same + 1):
        one, other = _NUMBER.match(piece, start), _NUMBER.match(data, at + start)
        if one and other and one.end() > same:
            return one, other
    return None


def _probed(pieces: list[bytes], load: Callable[[bytes], Unpickled]) -> _Pattern | None:
    probes = [b"G" + _PROBE + index.to_bytes(2) for index in range(len(pieces) - 1)]
    if any(_PROBE in piece for piece in pieces):
        return None
    try:
        unpickled = load(b"".join(map(bytes.__add__, pieces, [*probes, b""])))
    except CkptdError:
        return None
    found: dict[float, list[tuple[Any, Any]]] = {_value_of(probe): [] for probe in probes}
    for container, key in _slots_in(unpickled.tree):
        found.get(container[key], []).append((container, key))
    if any(len(slots) != 1 for slots in found.values()):
        return None
    return _Pattern(pieces, unpickled, [slots[0] for slots in found.values()])


def _slots_in(tree: Any) -> Iterator[tuple[Any, Any]]:
    """The floats in dictionaries and lists, but for those in a tensor's record."""
    pending, seen = [tree], set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict | list):
            for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
                if type(inner) is float:
                    yield value, key
                else:
                    pending.append(inner)
        elif type(value) is InertObject and not is_tensor(value):
            pending += (value.state, value.entries, value.items)


class FirstOfSeveral:
    """Loads the pickles of an average's inputs, newest first, without their optimizers' entries.

    One that differs from the first only in numbers gets the first one's tree, with the first one's numbers.
    """

    def __init__(self) -> None:
        self._pattern: _Pattern | None = None
        self.is_partial = False

    def load(self, data: bytes) -> Unpickled:
        load = partial(unpickle, skips_optimizer=True)
        if self._pattern is None:
            self._pattern = _Pattern([data], load(data), [])
            self.is_partial = bool(self._pattern.unpickled.all_storages)
        elif self._pattern.numbers_in(data) is None:
            if not (wider := self._pattern.widened(data, load)):
                return load(data)
            self._pattern = _Pattern(wider.pieces, self._pattern.unpickled, [])
        return self._pattern.unpickled


def load(data: bytes) -> Unpickled:
    """What `unpickle` gives."""
    if len(data) > recent.max_bytes:
        return unpickle(data)
    kept: list[_Pattern] = recent.patterns
    pattern = replaced = next((each for each in kept if each.fill(data)), None)
    for each in () if pattern else kept:
        if (wider := each.widened(data, unpickle)) and wider.fill(data):
            pattern, replaced = wider, each
            break
    pattern = pattern or _Pattern([data], unpickle(data), [])
    recent.keep([pattern, *(each for each in kept if each is not replaced)])
    return pattern.unpickled


def derived(tree: Any, key: Hashable, derive: Callable[[], T]) -> tuple[T, dict[float, float]]:
    """Remembers what follows from a tree, for the next pickle that differs only in numbers.

    `derive` sees a probe in place of each such number. The dictionary says which number each stands for.
    """
    for pattern in recent.patterns[:1]:
        if pattern.unpickled.tree is tree:
            if key not in pattern.derived:
                pattern.put(pattern.probes)
                try:
                    pattern.derived[key] = derive()
                finally:
                    pattern.put(pattern.numbers)
            return pattern.derived[key], dict(zip(pattern.probes, map(float, pattern.numbers), strict=True))
    return derive(), {}
