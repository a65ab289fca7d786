"""Writes inert values back as the calls and the state that they were read from."""

import pickle
import struct
from collections.abc import Callable, Collection
from typing import Any

from ckptd.formats.common import limits
from ckptd.formats.common.inert import (
    ORDERED_DICT,
    SKIPPED,
    Global,
    InertObject,
    OldString,
    Ordered,
    Persistent,
    SkippedError,
)
from ckptd.formats.common.limits import LimitError

_MAKE = {"call": pickle.REDUCE, "new": pickle.NEWOBJ, "new_ex": pickle.NEWOBJ_EX}
_SHORT_TUPLES = {1: pickle.TUPLE1, 2: pickle.TUPLE2, 3: pickle.TUPLE3}
_TEXTS: dict[type, bytes] = {
    str: pickle.BINUNICODE,
    bytes: pickle.BINBYTES,
    OldString: pickle.BINSTRING,
}


def dumps(
    value: Any,
    protocol: int = 2,
    omit: Collection[int] = (),
    refer: Callable[[Persistent], Any] = lambda reference: reference.id,
) -> bytes:
    """Pickle `value` with no opcode that its source did not need, so whatever read that reads this.

    `omit` holds the `id` of each object to leave out: a dict loses the entry, and a sequence gets None.
    `refer` gives the id to write for a persistent reference.
    """
    writer = _Pickler(protocol, omit, refer)
    try:
        writer.save(value)
    except RecursionError:
        raise LimitError("the nesting of its pickle", limits.MAX_DEPTH) from None
    return pickle.PROTO + bytes([protocol]) + writer.out + pickle.STOP


def _is_small(value: Any) -> bool:
    """Whether it is written in full each time."""
    return (type(value) in (int, bool) and abs(value) < 1 << 31) or (type(value) is tuple and not value)


class _Pickler:
    def __init__(self, protocol: int, omit: Collection[int], refer: Callable[[Persistent], Any]) -> None:
        self.protocol = protocol
        self.omit = omit
        self.refer = refer
        self.out = bytearray()
        self.memo: dict[int, int] = {}
        # An id is unique only while its object lives.
        self.alive: list[Any] = []
        # By the ids of a tensor's parts: the opcodes before its storage's key, and after it.
        self.around_key: dict[tuple[int, ...], tuple[bytes, bytes]] = {}

    def save(self, value: Any) -> None:
        kind = type(value)
        if kind is int and -(1 << 31) <= value < 1 << 31:
            self.out += b"K%c" % value if 0 <= value < 256 else pickle.BININT + struct.pack("<i", value)
        elif value is None or id(value) in self.omit:
            self.out += pickle.NONE
        elif kind is bool:
            self.out += pickle.NEWTRUE if value else pickle.NEWFALSE
        elif kind is float:
            self.out += pickle.BINFLOAT + struct.pack(">d", value)
        elif id(value) in self.memo:
            self._recall(value)
        elif kind is tuple:
            self._tuple(value)
        elif kind is InertObject:
            if not self._tensor(value):
                self._record(value)
        elif kind is Persistent:
            self.save(self.refer(value))
            self.out += pickle.BINPERSID
            self._remember(value)
        elif kind is list:
            self.out += pickle.EMPTY_LIST
            self._remember(value)
            self._batch(value, pickle.APPENDS)
        elif kind is dict:
            self.out += pickle.EMPTY_DICT
            self._remember(value)
            self._entries(value)
        elif kind is Ordered:
            self.save(ORDERED_DICT)
            self.out += pickle.EMPTY_TUPLE + pickle.REDUCE
            self._remember(value)
            self._entries(value)
            self._state(value.state)
        else:
            self._atom(value)
            self._remember(value)

    def _atom(self, value: Any) -> None:
        kind = type(value)
        if kind is Global and self.protocol >= 4:
            self.save(value.module)
            self.save(value.name)
            self.out += pickle.STACK_GLOBAL
        elif kind is Global:
            self.out += pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
        elif kind is int:
            data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            short = len(data) < 256
            self.out += b"\x8a%c" % len(data) if short else pickle.LONG4 + struct.pack("<i", len(data))
            self.out += data
        elif value is SKIPPED:
            raise SkippedError
        elif kind is bytearray:
            self.out += pickle.BYTEARRAY8 + struct.pack("<Q", len(value)) + value
        else:
            data = value.encode("utf-8", "surrogatepass") if kind is str else value
            self.out += _TEXTS[kind] + struct.pack("<I", len(data)) + data

    def _tuple(self, value: tuple[Any, ...]) -> None:
        if not value:
            self.out += pickle.EMPTY_TUPLE
            return
        if len(value) not in _SHORT_TUPLES:
            self.out += pickle.MARK
        for item in value:
            self.save(item)
        self.out += _SHORT_TUPLES.get(len(value), pickle.TUPLE)
        self._remember(value)

    def _tensor(self, record: InertObject) -> bool:
        """Write a plain tensor like an earlier one of its type and shape. False if it is anything else."""
        args = record.args
        if not (
            record.kind == "call"
            and len(args) == 6
            and type(args[0]) is Persistent
            and type(args[5]) is Ordered
            and not (args[5] or args[5].state is not None or record.items or record.entries)
            and record.state is None
        ):
            return False
        storage = self.refer(args[0])
        if type(storage) is not tuple or len(storage) != 5 or type(storage[2]) is not str:
            return False
        parts = (record.maker, *storage[:2], *storage[3:], *args[1:5], ORDERED_DICT)
        ids = tuple(map(id, parts))
        if ids not in self.around_key:
            # Only opcodes that remember nothing can be repeated.
            if not all(id(part) in self.memo or _is_small(part) for part in parts):
                return False
            maker, tag, kind, *rest, hooks = map(self._opcodes, parts)
            self.around_key[ids] = b"%b((%b%b" % (maker, tag, kind), b"%b%btQ%b%b%b%b%b)RtR" % (*rest, hooks)
        before, after = self.around_key[ids]
        self.out += before
        self._atom(storage[2])
        self.out += after
        self._remember(record)
        return True

    def _opcodes(self, value: Any) -> bytes:
        start = len(self.out)
        self.save(value)
        opcodes = bytes(self.out[start:])
        del self.out[start:]
        return opcodes

    def _record(self, record: InertObject) -> None:
        if record.kind == "set":
            self.out += pickle.EMPTY_SET
            self._remember(record)
            self._batch(record.items or [], pickle.ADDITEMS)
            return
        if record.kind == "frozenset":
            self.out += pickle.MARK
            for item in record.items or ():
                self.save(item)
            self.out += pickle.FROZENSET
            self._remember(record)
            return
        self.save(record.maker)
        if record.kind == "new_ex":
            for part in record.args:
                self.save(part)
        elif id(record.args) in self.memo:
            self._recall(record.args)
        else:  # never omitted: a call needs its tuple
            self._tuple(record.args)
        self.out += _MAKE[record.kind]
        if self._remember(record):
            self._batch(record.items or [], pickle.APPENDS)
            self._entries(record.entries or {})
            self._state(record.state)

    def _entries(self, mapping: dict[Any, Any]) -> None:
        pairs = [part for pair in mapping.items() if id(pair[1]) not in self.omit for part in pair]
        self._batch(pairs, pickle.SETITEMS)

    def _batch(self, values: list[Any], opcode: bytes) -> None:
        if values:
            self.out += pickle.MARK
            for value in values:
                self.save(value)
            self.out += opcode

    def _state(self, state: Any) -> None:
        if state is not None and id(state) not in self.omit:
            self.save(state)
            self.out += pickle.BUILD

    def _remember(self, value: Any) -> bool:
        """False if a cycle through its parts has already written it; that copy then takes its place."""
        if id(value) in self.memo:
            self.out += pickle.POP
            self._recall(value)
            return False
        index = self.memo[id(value)] = len(self.alive)
        self.alive.append(value)
        self.out += b"q%c" % index if index < 256 else pickle.LONG_BINPUT + struct.pack("<I", index)
        return True

    def _recall(self, value: Any) -> None:
        index = self.memo[id(value)]
        self.out += b"h%c" % index if index < 256 else pickle.LONG_BINGET + struct.pack("<I", index)
