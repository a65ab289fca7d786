"""Recognises storages and tensors among the inert records of a torch pickle."""

import math
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from typing import Any, cast

from msgspec import Struct, structs

from ckptd.formats.common import limits
from ckptd.formats.common.dtypes import FLOATS, ITEM_SIZE, PACKED
from ckptd.formats.common.inert import SKIPPED, Global, InertObject, Persistent, SkippedError, mapping_of
from ckptd.formats.common.names import ONE_RANK
from ckptd.formats.common.tensors import Shape, dense_strides
from ckptd.model.errors import DamagedError, UnsupportedError

_STORAGE_TYPES = {
    f"{name}Storage": dtype
    for name, dtype in {
        "Float": "float32",
        "Double": "float64",
        "Half": "float16",
        "BFloat16": "bfloat16",
        "ComplexFloat": "complex64",
        "ComplexDouble": "complex128",
        "Long": "int64",
        "Int": "int32",
        "Short": "int16",
        "Char": "int8",
        "Byte": "uint8",
        "Untyped": "uint8",
        "Bool": "bool",
        "QInt8": "qint8",
        "QInt32": "qint32",
        "QUInt8": "quint8",
        "QUInt4x2": "quint4x2",
        "QUInt2x4": "quint2x4",
    }.items()
}
_PLAIN = {"_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"}
PARAMETERS = {"_rebuild_parameter", "_rebuild_parameter_with_state", "Parameter"}
_WRAPPERS = {*PARAMETERS, "_rebuild_device_tensor_from_cpu_tensor", "_rebuild_nested_tensor"}
_SUBCLASSES = {"_rebuild_from_type", "_rebuild_from_type_v2"}
_REFUSED = {"_rebuild_device_tensor_from_numpy", "_rebuild_xla_tensor"}
_TENSORS = {*_PLAIN, *_WRAPPERS, *_SUBCLASSES, *_REFUSED, "_rebuild_qtensor", "_rebuild_sparse_tensor"}
_MAX_WRAPPED = 64
_DAMAGED = "its pickle holds a tensor that makes no sense"


class Storage(Struct, frozen=True, gc=False):
    key: str
    dtype: str
    nbytes: int


class TensorView(Struct, frozen=True, gc=False):
    """Equal views are one tensor under several names."""

    key: str
    dtype: str
    shape: Shape
    strides: Shape
    # The bytes of the storage that it spans.
    start: int
    end: int
    # The order of its axes in the storage, if it fills its span; None if it has gaps or repeats.
    order: Shape | None
    encoding: str = ""
    fixed: bool = False

    @property
    def count(self) -> int:
        return math.prod(self.shape)


def storage_of(reference: Persistent) -> Storage | None:
    """None for the source of a class, which old files refer to in the same way."""
    if known := reference.storage:
        return cast(Storage, known)
    parts = reference.id if type(reference.id) is tuple and len(reference.id) >= 4 else (None,)
    if parts[0] == "module":
        return None
    if parts[0] == "storage" and len(parts) >= 5:
        _, kind, key, _, count = parts[:5]
        if (
            type(kind) is Global
            and type(key) is str
            and len(key) <= limits.MAX_NAME_LENGTH
            and _is_count(count)
        ):
            dtype = _STORAGE_TYPES.get(kind.name)
            if dtype is None:
                raise UnsupportedError(f"it holds a storage of the unknown type {kind.name!r}")
            reference.storage = storage = Storage(key, dtype, count * ITEM_SIZE[dtype])
            return storage
    raise DamagedError("its pickle refers to something that is no storage")


def storages_of(references: Iterable[Persistent]) -> dict[str, Storage]:
    storages: dict[str, Storage] = {}
    for reference in references:
        storage = storage_of(reference)
        if storage and storages.setdefault(storage.key, storage).nbytes != storage.nbytes:
            raise DamagedError(f"its pickle gives two sizes for storage {storage.key!r}")
    limits.enforce(len(storages), limits.MAX_TENSORS, "the number of its tensors")
    return storages


def is_tensor(value: object) -> bool:
    if type(value) is not InertObject or type(value.maker) is not Global or value.maker.name not in _TENSORS:
        return False
    if value.maker.name in _SUBCLASSES:
        return (
            bool(value.args)
            and type(value.args[0]) is Global
            and value.args[0].name in (*_TENSORS, "_rebuild_wrapper_subclass")
        )
    if value.maker.name in PARAMETERS and value.args and type(value.args[0]) is InertObject:
        return value.args[0].name in _TENSORS and value.maker.module.startswith("torch")
    return value.maker.module.startswith("torch")


def views_of(tensor: InertObject, depth: int = 0) -> dict[str, TensorView]:
    """A tensor's data, by the suffix that each part adds to its name. An ordinary tensor has one part, ""."""
    name, args = tensor.name, tensor.args
    if depth > 4:
        raise DamagedError(_DAMAGED)
    if name in _PLAIN:
        return {"": _plain(args, typed=name == "_rebuild_tensor_v3")}
    if name in _REFUSED:
        raise UnsupportedError("its tensors are pickled as numpy arrays; move them to the CPU before saving")
    match args:
        case (InertObject() as inner, *_) if name in _WRAPPERS:
            return views_of(inner, depth + 1)
        case (Global(name="_rebuild_wrapper_subclass"), Global() as kind, _, state) if name in _SUBCLASSES:
            return _wrapped(kind.name, state, depth)
        case (Global() as maker, _, tuple(inner_args), *_) if name in _SUBCLASSES:
            return views_of(InertObject("call", maker, inner_args), depth + 1)
        case (_, tuple(parts)) if name == "_rebuild_sparse_tensor":
            if views := _inner_views(parts[:3], depth):
                *indices, values = views
                return {"": values, **_fixed("sparse indices", indices)}
        case (Persistent() as reference, _, _, _, tuple(scheme), *_) if name == "_rebuild_qtensor":
            if storage := storage_of(reference):
                size = storage.nbytes
                scale = " ".join(str(part) for part in scheme[:4] if type(part) is float or _is_count(part))
                data = TensorView(storage.key, "uint8", (size,), (1,), 0, size, (), scale, fixed=True)
                return {"": data, **_fixed("quantization", _inner_views(scheme[:4], depth))}
    if name not in _TENSORS:  # on the meta device, say
        return {}
    raise DamagedError(_DAMAGED)


def _wrapped(kind: str, state: Any, depth: int) -> dict[str, TensorView]:
    """The tensors inside a subclass that has no data of its own, such as torchao's and DTensor."""
    views: list[TensorView] = []
    pending = [state]
    for value in islice(pending, _MAX_WRAPPED):
        if is_tensor(value):
            views += views_of(value, depth + 1).values()
        elif type(value) in (list, tuple):
            pending += value[:_MAX_WRAPPED]
        elif mapping := mapping_of(value):
            if SKIPPED in mapping:
                raise SkippedError
            pending += islice(mapping.values(), _MAX_WRAPPED)
        elif type(value) is InertObject:
            pending += value.args[:_MAX_WRAPPED]
    if not views:
        return {}
    if kind in ("DTensor", "ShardedTensor"):
        return {"": structs.replace(views[0], encoding=ONE_RANK)}
    # One float tensor is the weight itself. Anything else encodes it in a way that only its class knows.
    if len(views) == 1 and views[0].dtype in FLOATS and ITEM_SIZE[views[0].dtype] > 1:
        return {"": views[0]}
    return {"": structs.replace(views[0], fixed=True), **_fixed("quantization", views[1:])}


def _inner_views(parts: tuple[Any, ...], depth: int) -> list[TensorView]:
    return [view for part in parts if is_tensor(part) for view in views_of(part, depth + 2).values()]


def _fixed(label: str, views: Iterable[TensorView | None]) -> dict[str, TensorView]:
    return {f" ({label} {n})": structs.replace(view, fixed=True) for n, view in enumerate(views) if view}


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 62


def _plain(args: tuple[Any, ...], typed: bool) -> TensorView:
    if len(args) < (7 if typed else 4) or type(args[0]) is not Persistent:
        raise DamagedError(_DAMAGED)
    reference, offset, shape, strides = args[:4]
    storage = storage_of(reference)
    if not storage or type(shape) is not tuple or type(strides) is not tuple or len(shape) != len(strides):
        raise DamagedError(_DAMAGED)
    limits.enforce(len(shape), limits.MAX_DIMENSIONS, "the number of a tensor's dimensions")
    if not all(map(_is_count, (offset, *shape, *strides))):
        raise DamagedError(_DAMAGED)
    dtype = storage.dtype
    if typed:
        dtype = args[6].name if type(args[6]) is Global else ""
        if dtype not in ITEM_SIZE:
            raise UnsupportedError(f"it holds a tensor of the unknown type {dtype!r}")
    match reference.id[5:6]:
        case ((_, int(inside), _),) if _is_count(inside):  # before torch 0.4 a storage could lie in another
            offset += inside
    span, order = _layout(shape, strides)
    start = offset * ITEM_SIZE[dtype] if span else 0
    end = start + span * ITEM_SIZE[dtype]
    if end > storage.nbytes:
        raise DamagedError("its pickle holds a tensor that is larger than its storage")
    flags = args[-1] if type(args[-1]) is dict else None
    encoding = " ".join(flag for flag in ("conj", "neg") if flags.get(flag)) if flags else ""
    return TensorView(storage.key, dtype, shape, strides, start, end, order, encoding, dtype == PACKED)


@lru_cache(maxsize=1024)
def _layout(shape: Shape, strides: Shape) -> tuple[int, Shape | None]:
    """How many elements a view spans, and its `TensorView.order`."""
    if 0 in shape:
        return 0, ()
    span = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    for order in ((), tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))):
        dense = dense_strides(shape, order)
        if all(length == 1 or a == b for length, a, b in zip(shape, strides, dense, strict=True)):
            return span, order
    return span, None
