"""One way to number the saves of a series, such as by the step in their names or by the epoch they store."""

import math
from collections.abc import Sequence
from itertools import pairwise


class Numbering:
    """`name` is where the numbers are from, their unit if known, and perhaps a key: "field:step:iter_num"."""

    def __init__(self, name: str, numbers: list[int | None], is_live: Sequence[bool]) -> None:
        self.name = name
        self.origin, self.unit = name.split(":")[:2]
        # By a checkpoint's index among the saves.
        self.numbers = numbers
        self.sorted = sorted({each for each in numbers if each is not None})
        live = {each for each, counts in zip(numbers, is_live, strict=True) if each is not None and counts}
        # Without those that a rewind left behind.
        self.live = sorted(live) or self.sorted
        self.top, self.stride = self.sorted[-1], stride_of(self.sorted)
        # How far apart the saves are at present.
        self.gap = max(1, self.top - self.sorted[-2] if len(self.sorted) > 1 else self.top, self.stride)
        self.is_even = len({later - earlier for earlier, later in pairwise(self.sorted)}) <= 1

    def counts_like(self, other: "Numbering") -> bool:
        """The two differ by at most one, as a count from 0 does from a count from 1."""
        pairs = zip(self.numbers, other.numbers, strict=True)
        return all(abs(one - two) <= 1 for one, two in pairs if one is not None and two is not None)


def stride_of(numbers: Sequence[int]) -> int:
    """The spacing of sorted numbers. The last is ignored, since a training may end between two saves."""
    if len(numbers) == 1:
        return abs(numbers[0])
    regular = numbers[:-1] if len(numbers) > 3 else numbers
    return math.gcd(*(later - earlier for earlier, later in pairwise(regular)))


def base_of(numbers: Sequence[int]) -> int | None:
    """Whether they count from 0 or from 1: 5, 10, 15 are from 1, and 4, 9, 14 from 0."""
    first, stride = numbers[0], stride_of(numbers)
    if first in (0, 1):
        return first
    if stride < 2:
        return None
    return {0: 1, stride - 1: 0}.get(first % stride)
