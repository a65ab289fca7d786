"""Collects the numbers, histories and short texts that stand beside a checkpoint's weights."""

import struct
import sys
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any

from ckptd.formats.common import limits
from ckptd.formats.common.inert import InertObject, mapping_of
from ckptd.formats.pytorch.index import CONTAINERS, TensorIndex, children, join
from ckptd.formats.pytorch.views import TensorView, is_tensor, views_of

# One top-level key gets no more than this share of each limit, so a long config cannot crowd out a score.
_SHARE = 4
_MAX_VISITS = 2000
_MAX_KEY_LENGTH = 400
_NUMPY_CODES = {"f2": "e", "f4": "f", "f8": "d", "i1": "b", "i2": "h", "i4": "i", "i8": "q"}
_NUMPY_CODES |= {"u1": "B", "u2": "H", "u4": "I", "u8": "Q"}
_TORCH_CODES = {"float16": "e", "float32": "f", "float64": "d", "int16": "h", "int32": "i", "int64": "q"}


class Fields:
    def __init__(self, tree: Any, index: TensorIndex, read: Callable[[TensorView], bytes | None]) -> None:
        """`read` gives the bytes of a small view, or None if they are out of reach."""
        self.numbers: dict[str, float] = {}
        self.histories: dict[str, tuple[float, ...]] = {}
        self.texts: dict[str, str] = {}
        self._read = read
        self._reads = 2 * limits.MAX_HISTORY_LENGTH
        self._budget = limits.MAX_HISTORIES * limits.MAX_HISTORY_LENGTH
        weights = {id(found.record) for found in index.weights} if index.has_weights else set()
        top = list(islice((pair for pair in children(tree) if id(pair[1]) not in weights), limits.MAX_FIELDS))
        is_mapping = mapping_of(tree) is not None
        self.keys = tuple(key for key, _ in top if is_mapping and len(key) <= _MAX_KEY_LENGTH)
        if index.is_optimizer_only:
            return
        self._skip = weights | index.training
        # Plain values come first, since the containers may use up the limits.
        for key, value in sorted(
            top, key=lambda pair: type(pair[1]) in CONTAINERS and not is_tensor(pair[1])
        ):
            self._collect(key, value)

    def _collect(self, key: str, value: Any) -> None:
        """Breadth first, so that what is left out lies deepest."""
        most_numbers = min(limits.MAX_FIELDS, len(self.numbers) + limits.MAX_FIELDS // _SHARE)
        most_histories = min(limits.MAX_HISTORIES, len(self.histories) + limits.MAX_HISTORIES // _SHARE)
        most_texts = min(limits.MAX_TEXTS, len(self.texts) + limits.MAX_TEXTS // _SHARE)
        queue = deque([(key, value)])
        visits = _MAX_VISITS
        while queue:
            path, value = queue.popleft()
            if value is None or id(value) in self._skip or len(path) > _MAX_KEY_LENGTH:
                continue
            if type(value) is str:
                if len(value) <= limits.MAX_TEXT_LENGTH and len(self.texts) < most_texts:
                    self.texts[_plain(path)] = _plain(value)
            elif (number := self._number(value)) is not None:
                if len(self.numbers) < most_numbers:
                    self.numbers[_plain(path)] = number
            elif history := self._history(value):
                if len(self.histories) < most_histories:
                    self.histories[_plain(path)] = history
            elif isinstance(value, dict | list | tuple) or (mapping_of(value) and not is_tensor(value)):
                if type(value) in (list, tuple) and len(value) > limits.MAX_HISTORIES:
                    continue
                self._skip.add(id(value))
                inner = (pair for pair in children(value) if id(pair[1]) not in self._skip)
                added = [(join(path, inner_key), item) for inner_key, item in islice(inner, visits)]
                visits -= len(added)
                queue.extend(added)

    def _number(self, value: Any) -> float | None:
        if type(value) is float or (type(value) is int and abs(value) < 1 << 64):
            return float(value)
        numbers = self._array(value, 1) if type(value) is InertObject else ()
        return numbers[0] if numbers else None

    def _history(self, value: Any) -> tuple[float, ...]:
        most = min(limits.MAX_HISTORY_LENGTH, self._budget)
        if type(value) is InertObject:
            return self._array(value, most)
        if type(value) not in (list, tuple) or len(value) > most:
            return ()
        numbers = []
        for item in value:
            self._budget -= 1
            if (number := self._number(item)) is None:
                return ()
            numbers.append(number)
        return tuple(numbers)

    def _array(self, record: InertObject, most: int) -> tuple[float, ...]:
        """The values of a flat tensor or numpy array that has at most this many."""
        data: bytes | None = None
        order, code = "<", None
        if is_tensor(record):
            view = views_of(record).get("")
            if view and view.count <= most and view.order == () and (view.count == 1 or len(view.shape) == 1):
                code = "f" if view.dtype == "bfloat16" else _TORCH_CODES.get(view.dtype)
                self._reads -= 1
                data = self._read(view) if code and self._reads >= 0 else None
                if data and view.dtype == "bfloat16":
                    data = b"".join(b"\0\0" + data[at : at + 2] for at in range(0, len(data), 2))
        else:
            match record.name, record.args, record.state:
                case ("scalar", (dtype, raw), _) | ("_reconstruct", _, (_, () | (_,), dtype, _, raw)):
                    match dtype:
                        case InertObject(args=(str(kind), *_), state=(_, str(byte_order), *_)):
                            order, code = ">" if byte_order == ">" else "<", _NUMPY_CODES.get(kind)
                            data = _bytes(raw, 8 * most)
        if (
            not code
            or not data
            or len(data) % struct.calcsize(code)
            or len(data) > most * struct.calcsize(code)
        ):
            return ()
        count = len(data) // struct.calcsize(code)
        self._budget -= count - 1
        return tuple(map(float, struct.unpack(f"{order}{count}{code}", data)))


def _bytes(value: Any, most: int) -> bytes | None:
    """Protocol 2 pickles bytes as a call that encodes a string."""
    if type(value) is InertObject and value.name == "encode" and value.args:
        value = value.args[0]
    if not isinstance(value, str | bytes) or len(value) > most:
        return None
    return value.encode("latin-1", "replace") if isinstance(value, str) else value


def _plain(text: str) -> str:
    """Fit for JSON, and shared among the checkpoints that repeat it."""
    return sys.intern(text.encode(errors="replace").decode())
