"""Reads a pickle of any protocol into inert values.

The standard unpickler is unsafe even with a harmless `find_class`: one memo index makes it allocate
gigabytes, and a key of nested tuples makes it hash for years or overflow its stack. This one imports
nothing, calls nothing, and does a bounded amount of work for each opcode.
"""

import io
import pickletools
import re
import struct
import time
from collections.abc import Callable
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
from ckptd.formats.common.limits import CutShortError, LimitError
from ckptd.model.errors import DamagedError
from ckptd.system.collector import collector_paused

_U32 = struct.Struct("<I").unpack_from
_I32 = struct.Struct("<i").unpack_from
_F64 = struct.Struct(">d").unpack_from
_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}
_LITERALS = {"INT", "LONG", "LONG1", "LONG4", "FLOAT", "UNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
_LITERALS |= {"BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"}
_UNSET = object()
# Given a call's function and arguments: what stands for its result, or None for the usual record of it.
ReplaceCall = Callable[[Any, Any], Any]

# Nearly all of a checkpoint's pickle is this one sequence, from the arguments of a tensor's call to its end.
_PARTS = {b"get": rb"(?:h.|j....)", b"int": rb"(?:K.|M..|J....)"}
_PARTS[b"ints"] = rb"(?:(\)|%(int)b{1,3}[\x85-\x87]|\(%(int)b{4,8}t)(?:r....)?)" % _PARTS
_TENSOR = re.compile(
    rb"\((%(get)b%(get)b)X(.)\0\0\0(\d+)r(....)(%(get)b%(int)b)tr....Q"
    rb"(%(int)b)%(ints)b%(ints)b([\x88\x89]%(get)b)\)Rr....tr....Rr(....)" % _PARTS,
    re.DOTALL,
)

# An optimizer's state is a dict of small dicts under whole numbers. `_ENTRIES` matches a run of them, from
# after one's EMPTY_DICT to after another's.
_PARTS[b"key"] = rb"X(?:\x02\0\0\0\d\d|\x03\0\0\0\d{3}|\x04\0\0\0\d{4}|\x05\0\0\0\d{5}|\x06\0\0\0\d{6})"
_PARTS[b"dims"] = rb"(?:\)|%(int)b{1,3}[\x85-\x87]r....|\(%(int)b{4,8}tr....)" % _PARTS
_PARTS[b"value"] = (
    rb"(?:%(get)b\(\(%(get)b%(get)b%(key)br....%(get)b%(int)btr....Q%(int)b%(dims)b%(dims)b[\x88\x89]%(get)b"
    rb"\)Rr....tr....Rr....|%(int)b|G.{8}|N)" % _PARTS
)
_ENTRY = re.compile(rb"r....(?:\((?:%(get)b%(value)b){2,8}u|%(get)b%(value)bs)" % _PARTS, re.DOTALL)
_ENTRIES = re.compile(rb"(?:%b%b\}){8,1000}" % (_ENTRY.pattern, _PARTS[b"int"]), re.DOTALL)

# A distributed checkpoint's metadata has three small dataclasses for each chunk. `_RECORD` matches one, from
# after its NEWOBJ to its BUILD. A field holds a `torch.Size`, an earlier value or a constant.
_PARTS[b"size"] = rb"%(get)b(?:%(int)b{1,3}[\x85-\x87]|\(%(int)b{4,8}t)\x94\x85\x94R\x94" % _PARTS
_FIELD = re.compile(rb"(%(get)b)(?:(%(size)b)|(%(get)b)|(%(int)b|\x8a\x05.{5}|N))" % _PARTS, re.DOTALL)
_RECORD = re.compile(rb"\x94\}\x94\(((?>%b){2,8})ub" % _FIELD.pattern, re.DOTALL)


def loads(data: bytes) -> Any:
    """The value of the pickle at the start of `data`."""
    return load_at(data, 0)[0]


@collector_paused()
def load_at(
    data: bytes,
    start: int,
    references: list[Persistent] | None = None,
    replace_call: ReplaceCall | None = None,
    skipped: list[int] | None = None,
) -> tuple[Any, int]:
    """The value of the pickle at `start`, and the offset of its end. `references` collects what it names.

    Given a list as `skipped`, it passes over runs of an optimizer's entries without making an object for
    each, and adds where each run starts. It raises `SkippedError` if the rest refers to one.
    """
    if len(data) > limits.MAX_PICKLE_BYTES:
        raise LimitError("the size of its pickle", limits.MAX_PICKLE_BYTES)
    machine = _Machine(data, replace_call, skipped)
    try:
        loaded = machine.run(start, [] if references is None else references)
        if machine.skips_outside_dicts:
            raise SkippedError
        return loaded
    except (LookupError, ValueError, TypeError, AttributeError, OverflowError, struct.error) as error:
        if skipped:
            raise SkippedError from None
        if machine.ran_out:
            raise CutShortError("its pickle is cut short") from None
        raise DamagedError(f"its pickle is damaged ({type(error).__name__})") from None


class _Machine:
    def __init__(
        self, data: bytes, replace_call: ReplaceCall | None = None, skipped: list[int] | None = None
    ) -> None:
        self.data, self.replace_call, self.skipped = data, replace_call, skipped
        self.skips_outside_dicts = 0
        self.stream = io.BytesIO(data)
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: list[Any] = []
        self.ran_out = False
        self.copied = 0
        self.constants: dict[tuple[bytes, ...], tuple[Any, ...]] = {}
        self.deadline = time.thread_time() + limits.MAX_PICKLE_SECONDS

    def run(self, at: int, references: list[Persistent]) -> tuple[Any, int]:
        """The opcodes that tensors are made of are inline, by number and by frequency, for speed."""
        data, stack, marks, memo = self.data, self.stack, self.marks, self.memo
        push, pop = stack.append, stack.pop
        try:
            for _ in range(limits.MAX_PICKLE_OPCODES):
                code = data[at]
                at += 1
                if code == 114:  # LONG_BINPUT
                    (index,) = _U32(data, at)
                    at += 4
                    if index == len(memo):
                        memo.append(stack[-1])
                    else:
                        self._put(index)
                elif code == 104:  # BINGET
                    value = memo[data[at]]
                    at += 1
                    if value is _UNSET:
                        raise KeyError
                    push(value)
                elif code == 75:  # BININT1
                    push(data[at])
                    at += 1
                elif code == 40:  # MARK
                    if (found := _TENSOR.match(data, at)) and self._tensor(found, references):
                        at = found.end()
                    else:
                        marks.append(len(stack))
                elif code == 116:  # TUPLE
                    mark = marks.pop()
                    stack[mark:] = (tuple(stack[mark:]),)
                elif code == 82:  # REDUCE
                    args = pop()
                    stack[-1] = self._call(stack[-1], args)
                elif code == 88:  # BINUNICODE
                    start = at + 4
                    at = start + _U32(data, at)[0]
                    push(str(data[start:at], "utf-8", "surrogatepass"))
                elif code in _CONSTANTS:
                    push(_CONSTANTS[code])
                elif code == 77:  # BININT2
                    push(data[at] | data[at + 1] << 8)
                    at += 2
                elif code == 81:  # BINPERSID
                    stack[-1] = value = Persistent(stack[-1])
                    references.append(value)
                elif code == 133:  # TUPLE1
                    stack[-1] = (stack[-1],)
                elif code == 134:  # TUPLE2
                    value = pop()
                    stack[-1] = (stack[-1], value)
                elif code == 113:  # BINPUT
                    self._put(data[at])
                    at += 1
                elif code == 148:  # MEMOIZE
                    memo.append(stack[-1])
                elif code == 74:  # BININT
                    push(_I32(data, at)[0])
                    at += 4
                elif code == 106:  # LONG_BINGET
                    self._get(_U32(data, at)[0])
                    at += 4
                elif code == 71:  # BINFLOAT
                    push(_F64(data, at)[0])
                    at += 8
                elif code == 125:  # EMPTY_DICT
                    if self.skipped is not None and stack and type(stack[-1]) is int:
                        at = self._skip_entries(at, self.skipped)
                    push({})
                elif code == 117:  # SETITEMS
                    self._set_items(self._marked())
                elif code == 129:  # NEWOBJ
                    args = _arguments(pop())
                    stack[-1] = InertObject("new", stack[-1], args)
                    if (found := _RECORD.match(data, at)) and self._record(found[1]):
                        at = found.end()
                elif code == 46:  # STOP
                    return pop(), at
                else:
                    self.stream.seek(at)
                    try:
                        self._rare(_OPCODES[code])
                    finally:
                        at = self.stream.tell()
        except Exception:
            # The longest argument of a fixed size has 8 bytes.
            self.ran_out = at + 8 > len(data)
            raise
        raise LimitError("the number of opcodes in its pickle", limits.MAX_PICKLE_OPCODES)

    def _tensor(self, found: re.Match[bytes], references: list[Persistent]) -> bool:
        """Do in one step what the opcodes of `_TENSOR` do. False if they must be taken one by one."""
        head, length, key, first, place, offset, shape, strides, tail, last = found.groups()
        opcodes = head, place, offset, shape, strides, tail
        if opcodes not in self.constants:
            machine = _Machine(b"(%bt." % b"".join(opcodes))
            machine.memo = self.memo
            try:
                self.constants[opcodes] = machine.run(0, [])[0]
            except LookupError:  # it refers to a part of itself
                return False
        constants = self.constants[opcodes]
        if len(constants) != 9 or len(key) != length[0] or len(references) > limits.MAX_TENSORS:
            return False
        tag, kind, location, count, offset, shape, strides, requires_grad, hooks_type = constants
        key = key.decode()
        reference = Persistent((tag, kind, key, location, count))
        hooks = self._call(hooks_type, ())
        args = (reference, offset, shape, strides, requires_grad, hooks)
        tensor = InertObject("call", self.stack[-1], args)
        made = (key, reference.id, *filter(None, (shape, strides)), hooks, args, tensor)
        if _U32(first)[0] != len(self.memo) or _U32(last)[0] != len(self.memo) + len(made) - 1:
            return False
        self.memo += made
        self.stack[-1] = tensor
        references.append(reference)
        return True

    def _record(self, fields: bytes) -> bool:
        """Do in one step what the opcodes of `_RECORD` do. False if they must be taken one by one."""
        memo, record = self.memo, self.stack[-1]
        state: dict[str, Any] = {}
        made = [record, state]
        try:
            for name, size, earlier, constant in _FIELD.findall(fields):
                if size:
                    made += self.constants.get((size,)) or self._size(size)
                    value = made[-1]
                elif earlier:
                    value = memo[int.from_bytes(earlier[1:], "little")]
                elif constant == b"N":
                    value = None
                else:
                    digits = constant[2:] if constant[0] == 0x8A else constant[1:]
                    value = int.from_bytes(digits, "little", signed=len(digits) > 2)
                key = memo[int.from_bytes(name[1:], "little")]
                if type(key) is not str or len(key) > limits.MAX_NAME_LENGTH or value is _UNSET:
                    return False
                state[key] = value
        except LookupError:  # it refers to a part of itself
            return False
        record.state = state
        memo += made
        if len(memo) > 4 * limits.MAX_PICKLE_OPCODES:
            raise LimitError("the number of values in its pickle", 4 * limits.MAX_PICKLE_OPCODES)
        return True

    def _size(self, opcodes: bytes) -> tuple[Any, ...]:
        """The three values that the opcodes of a size put in the memo. Equal sizes share them."""
        machine = _Machine(opcodes[:-5] + b"\x86.")
        machine.memo = self.memo
        maker, numbers = machine.run(0, [])[0]
        self.constants[opcodes,] = made = (numbers, (numbers,), self._call(maker, (numbers,)))
        return made

    def _skip_entries(self, at: int, skipped: list[int]) -> int:
        """Returns where to go on. The entry there is read as usual, but loses its number."""
        found = _ENTRIES.match(self.data, at)
        if found is None:
            return at
        skipped.append(at)
        self.stack[-1] = SKIPPED
        self.skips_outside_dicts += 1
        return found.end()

    def _rare(self, opcode: pickletools.OpcodeInfo) -> None:
        stack = self.stack
        argument: Any = opcode.arg.reader(self.stream) if opcode.arg and opcode.name != "GLOBAL" else None
        match opcode.name:
            case name if name in _LITERALS:
                stack.append(argument)
            case "GLOBAL":
                stack.append(self._global(self._line(), self._line()))
            case "STACK_GLOBAL":
                stack.append(self._global(stack.pop(-2), stack.pop()))
            case "BUILD":
                self._build(stack.pop(), stack[-1])
            case "NEWOBJ_EX":
                stack.append(InertObject("new_ex", stack.pop(-3), (stack.pop(-2), stack.pop())))
            case "TUPLE3":
                stack.append((stack.pop(-3), stack.pop(-2), stack.pop()))
            case "EMPTY_LIST":
                stack.append([])
            case "APPEND":
                self._append([stack.pop()])
            case "APPENDS" | "ADDITEMS":
                self._append(self._marked())
            case "SETITEM":
                self._set_items([stack.pop(-2), stack.pop()])
            case "EMPTY_SET":
                stack.append(InertObject("set", None, ()))
            case "FROZENSET":
                stack.append(InertObject("frozenset", None, (), items=self._marked()))
            case "LIST":
                stack.append(self._marked())
            case "DICT":
                pairs = self._marked()
                stack.append({})
                self._set_items(pairs)
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":
                stack.append(argument if argument.isascii() else OldString(argument.encode("latin-1")))
            case "OBJ":
                maker, *args = self._marked()
                stack.append(InertObject("call" if args else "new", maker, tuple(args)))
            case "PUT":
                self._put(argument)
            case "GET":
                self._get(argument)
            case "POP" if not self.marks or self.marks[-1] < len(stack):
                stack.pop()
            case "POP" | "POP_MARK":
                self._marked()
            case "DUP":
                stack.append(stack[-1])
            case "PROTO" | "FRAME":
                pass
            case name:
                raise DamagedError(f"its pickle uses {name}, which no checkpoint needs")

    def _marked(self) -> list[Any]:
        mark = self.marks.pop()
        values = self.stack[mark:]
        del self.stack[mark:]
        return values

    def _line(self) -> str:
        line = self.stream.readline()
        if not line.endswith(b"\n"):
            raise ValueError
        return line[:-1].decode()

    def _put(self, index: int) -> None:
        if not 0 <= index < min(len(self.data), limits.MAX_PICKLE_OPCODES):
            raise DamagedError("its pickle is damaged (a memo index is out of range)")
        if index < len(self.memo):
            self.constants.clear()
        self.memo.extend([_UNSET] * (index + 1 - len(self.memo)))
        self.memo[index] = self.stack[-1]

    def _get(self, index: int) -> None:
        if self.memo[index] is _UNSET:
            raise KeyError
        self.stack.append(self.memo[index])

    def _global(self, module: object, name: object) -> Global:
        if type(module) is not str or type(name) is not str:
            raise TypeError
        if len(module) + len(name) > limits.MAX_NAME_LENGTH:
            raise LimitError("the length of a class's name", limits.MAX_NAME_LENGTH)
        return Global(module, name)

    def _call(self, maker: Any, args: Any) -> Any:
        if self.replace_call and (result := self.replace_call(maker, args)) is not None:
            return result
        if type(maker) is not Global or maker.name != "OrderedDict" or maker != ORDERED_DICT:
            return InertObject("call", maker, _arguments(args))
        ordered = Ordered()
        if args:  # Python 2 passes the pairs to the constructor
            self.copied += len(args[0])
            if self.copied > limits.MAX_TENSORS * 4:
                raise LimitError("the number of entries that its pickle copies", limits.MAX_TENSORS * 4)
            for key, value in args[0]:
                self._check_key(key)
                ordered[key] = value
        return ordered

    def _build(self, state: Any, target: Any) -> None:
        if type(target) not in (InertObject, Ordered):
            raise TypeError
        target.state = state

    def _append(self, values: list[Any]) -> None:
        target = self.stack[-1]
        if type(target) is InertObject:
            target.items = target.items or []
            target = target.items
        if type(target) is not list:
            raise TypeError
        target.extend(values)

    def _set_items(self, pairs: list[Any]) -> None:
        target = self.stack[-1]
        if type(target) is InertObject:
            target.entries = target.entries or {}
            target = target.entries
        if not isinstance(target, dict):
            raise TypeError
        for key, value in zip(pairs[::2], pairs[1::2], strict=True):
            if type(key) is not str or len(key) > limits.MAX_NAME_LENGTH:
                self._check_key(key)
                self.skips_outside_dicts -= key is SKIPPED
            target[key] = value

    def _check_key(self, key: object) -> None:
        """Bound the cost of hashing and comparing it."""
        parts = [key]
        for part in parts:
            if type(part) is tuple:
                parts.extend(part[: limits.MAX_KEY_PARTS])
                if len(parts) > limits.MAX_KEY_PARTS:
                    raise LimitError("the number of parts in a key of its pickle", limits.MAX_KEY_PARTS)
        if time.thread_time() > self.deadline:
            raise LimitError("the time in seconds to read its pickle", limits.MAX_PICKLE_SECONDS)


def _arguments(args: object) -> tuple[Any, ...]:
    if type(args) is not tuple:
        raise TypeError
    return args
