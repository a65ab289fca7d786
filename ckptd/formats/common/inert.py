"""What a pickle becomes when nothing in it may run: plain values, and records of the calls it asks for."""

from typing import Any, Literal

from msgspec import Struct


class Global(Struct, frozen=True, gc=False):
    """A class or a function, by name. It is never imported."""

    module: str
    name: str


class Persistent(Struct, eq=False):
    """A reference to something outside the pickle. torch's storages are these."""

    id: Any
    # What it turns out to refer to, kept for those who ask again.
    storage: Any = None


class InertObject(Struct, eq=False):
    """An object that was not built: the call that would build it, and what would then be put in it."""

    # call: maker(*args). new: maker.__new__(maker, *args). new_ex: the same, `args` being (args, kwargs).
    # set, frozenset: the members are in `items`, unhashed.
    kind: Literal["call", "new", "new_ex", "set", "frozenset"]
    maker: Any
    args: tuple[Any, ...]
    # For `__setstate__`; usually the attributes, as a dict.
    state: Any = None
    # What a subclass of list, or of dict, holds.
    items: list[Any] | None = None
    entries: dict[Any, Any] | None = None

    @property
    def name(self) -> str:
        """The maker's name without its module, such as "Namespace"."""
        return self.maker.name if type(self.maker) is Global else ""


class Ordered(dict[Any, Any]):
    """A `collections.OrderedDict`. A state dict's `_metadata` is in its `state`."""

    state: Any = None


class OldString(bytes):
    """A Python 2 string that is not ASCII. Whoever loads the pickle chooses its encoding."""


class Skipped:
    """As a key in a dict, `SKIPPED` stands for entries of an optimizer that were not read."""


class SkippedError(Exception):
    """Something needs what was skipped, so the pickle must be read again in full."""


SKIPPED = Skipped()
ORDERED_DICT = Global("collections", "OrderedDict")


def mapping_of(value: object) -> dict[Any, Any] | None:
    """The entries of a dict or of a subclass of dict, or else an object's attributes."""
    if isinstance(value, dict):
        return value
    if type(value) is not InertObject:
        return None
    if value.entries:
        return value.entries
    state = value.state
    if type(state) is tuple and len(state) == 2:  # a class with __slots__ gives (attributes, slots)
        state = state[0] or state[1]
    return state if isinstance(state, dict) else None
