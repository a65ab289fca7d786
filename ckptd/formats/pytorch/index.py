"""Works out what each value in a torch checkpoint is: a model's weight, training state, or neither."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from ckptd.formats.common import limits
from ckptd.formats.common.dtypes import FLOATS
from ckptd.formats.common.inert import SKIPPED, InertObject, Ordered, SkippedError, mapping_of
from ckptd.formats.common.limits import LimitError
from ckptd.formats.common.names import OPTIMIZER_KEY, is_under, names_a_model
from ckptd.formats.pytorch import training
from ckptd.formats.pytorch.views import PARAMETERS, TensorView, is_tensor, views_of
from ckptd.model.vocabulary import names_a_record

CONTAINERS = (dict, Ordered, list, tuple, InertObject)
_MODEL_KEY = re.compile(r"model|net|network|model_state|\w*state_dict")
# A visit to a module takes about as long as one to this many values.
_MODULE_COST = 32
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


class FoundTensor(Struct, eq=False):
    """A tensor, under one of its names."""

    # The container's path, and the key in it. A pickled module counts as one container, with dotted keys.
    group: str
    key: str
    record: InertObject
    views: dict[str, TensorView]
    in_model: bool = False
    # It belongs to a pickled module, but not to that module's state dict.
    is_transient: bool = False

    @property
    def name(self) -> str:
        return join(self.group, self.key)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.views[""].shape

    @property
    def is_single(self) -> bool:
        return self.views[""].count == 1


class TensorIndex:
    def __init__(self, tree: Any, weights_key: Sequence[str] = ()) -> None:
        self.has_optimizer = False
        # The ids of the objects that hold training state.
        self.training: set[int] = set()
        self._found: list[FoundTensor] = []
        self._state_dicts: dict[str, Any] = {}
        self._seen: set[int] = set()
        self._optimizers = 0
        self._optimizer_state: list[tuple[str, Any]] = []
        self._entries = 0
        self._tensors = 0
        # Nothing is left out of an object or of Lightning's hyperparameters, since loading needs all of them.
        self._in_settings = False
        # What has an optimizer's name but not the form of torch's, with its path and its tensors.
        self._proposed: list[tuple[str, Any, list[FoundTensor]]] = []
        # The tensors of schedulers, loss scalers and generators.
        self.other_state: list[FoundTensor] = []
        self._visit([tree] if is_tensor(tree) else tree, "", "", 0)
        self._drop_proven_optimizers()
        self.is_optimizer_only = self.has_optimizer and id(tree) in self.training
        self.training.discard(id(tree))

        chosen = [found for found in self._found if is_under(found.name, weights_key)] if weights_key else []
        models = [found for found in self._found if found.in_model]
        loose = [found for found in self._found if not found.in_model and not _is_score(found)]
        self.weights = chosen or models or loose
        # Tensors beside the models that may be learned too, such as a list of EMA parameters.
        self.extras = [] if chosen or not models else [found for found in loose if _may_be_learned(found)]
        self.has_weights = bool(chosen or models) or (self.has_optimizer and any(map(_may_be_learned, loose)))

    def _drop_proven_optimizers(self) -> None:
        """Moments have the shapes of a model outside them and, if they have parameters' names, its names."""
        inside = {found for *_, held in self._proposed for found in held}
        outside = [found for found in self._found if found not in inside]
        shapes, keys = {found.shape for found in outside}, {found.key for found in outside}
        for path, value, held in self._proposed:
            if not training.is_state_dict(value) and all(
                (found.key in keys and found.shape in shapes)
                if found.in_model
                else (found.is_single or found.shape in shapes or not outside)
                for found in held
            ):
                dropped = set(held)
                self._found = [found for found in self._found if found not in dropped]
                self._drop_optimizer(value, path)

    def beside(self) -> list[FoundTensor]:
        """What is neither averaged nor training state, such as a score."""
        averaged = {*self.weights, *self.extras}
        return [found for found in self._found if found not in averaged]

    def optimizer_views(self) -> dict[str, TensorView]:
        """Every tensor inside an optimizer, by its path."""
        views: dict[str, TensorView] = {}
        seen = {id(found.record) for found in self.weights}
        pending = list(self._optimizer_state)
        while pending:
            path, value = pending.pop()
            if type(value) in CONTAINERS and id(value) not in seen:
                seen.add(id(value))
                if is_tensor(value):
                    views |= {path + suffix: view for suffix, view in views_of(value).items()}
                else:
                    pending += [(join(path, key), inner) for key, inner in children(value)]
        return views

    def bare(self) -> Any:
        """The state dict alone or, of several models, a dict of state dicts."""
        models: dict[str, dict[Any, Any]] = {}
        views: dict[str, set[TensorView]] = {}
        for found in self.weights:
            models.setdefault(found.group, {})[found.key] = found.record
            views.setdefault(found.group, set()).add(found.views[""])
        # A module that is pickled beside its own state dict is no second model.
        largest = max(views, key=lambda group: len(views[group]))
        if all(each <= views[largest] for each in views.values()):
            models = {largest: models[largest]}
        for group, tensors in models.items():
            if (original := self._state_dicts.get(group)) is not None:
                # A module may put other things than tensors in its state dict, under dotted keys.
                models[group] = kept = type(original)(
                    (key, value)
                    for key, value in original.items()
                    if key in tensors or (type(key) is str and _is_module_state(key, value))
                )
                if type(kept) is Ordered:
                    kept.state = original.state
        return next(iter(models.values())) if len(models) == 1 else models

    def _visit(self, value: Any, path: str, key: str, depth: int) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        limits.enforce(depth, limits.MAX_DEPTH, "the nesting of its pickle")
        limits.enforce(
            len(self._seen), limits.MAX_CONTAINERS, "the number of lists, dicts and objects in its pickle"
        )
        outer = self._in_settings
        self._in_settings |= key == "hyper_parameters" or (type(value) is InertObject and not value.entries)
        if _is_module(value):
            self._module(value, path, "", depth, ())
        elif training.is_optimizer(value):
            self._optimizers += 1
            self._drop_optimizer(value, path)
        else:
            before, optimizers = len(self._found), self._optimizers
            self._container(value, path, key, depth)
            held = self._found[before:] if depth else []
            if self._optimizers > optimizers and training.wraps_optimizer(key):
                if not any(found.in_model for found in held):
                    del self._found[before:]
                    self._drop_optimizer(value, path)
            elif held and OPTIMIZER_KEY.fullmatch(key):
                self._proposed.append((path, value, held))
            elif (
                depth
                and not outer
                and training.is_other_state(key, value, depth == 1, any(map(_may_be_learned, held)))
                and not any(found.in_model for found in held)
            ):
                self.other_state += held
                del self._found[before:]
                self.training.add(id(value))
        self._in_settings = outer

    def _drop_optimizer(self, value: Any, path: str) -> None:
        self.has_optimizer = True
        self._optimizer_state.append((path, value))
        self.training.add(id(value))

    def _container(self, value: Any, path: str, key: str, depth: int) -> None:
        tensors: list[FoundTensor] = []
        others = dropped = 0
        for inner_key, inner in children(value):
            if not is_tensor(inner):
                others += 1
                if type(inner) in CONTAINERS and inner:
                    self._visit(inner, join(path, inner_key), inner_key, depth + 1)
                    dropped += id(inner) in self.training
            elif found := self._add(path, inner_key, inner):
                tensors.append(found)
        self._count(others)
        if dropped and dropped == others and not tensors:
            self.training.add(id(value))
        self._sort_tensors(value, tensors, path, key, depth, others)

    def _sort_tensors(
        self, value: Any, tensors: list[FoundTensor], path: str, key: str, depth: int, others: int
    ) -> None:
        """Of those that lie right in a container, beside this many `others` that are no tensors."""
        mapping = mapping_of(value)
        is_state_dict = training.is_state_dict(value)
        if (others or not depth) and not is_state_dict and not self._in_settings:
            for found in tensors:
                if training.is_lone_generator(found.key, found.views[""].dtype, found.shape):
                    self.other_state.append(found)
                    self.training.add(id(found.record))
            tensors = [found for found in tensors if id(found.record) not in self.training]
        self._found += tensors
        if not is_state_dict:
            tensors = [found for found in tensors if not _is_mixed_in(found, beside_others=bool(others))]
        is_model = mapping is not None and (
            is_state_dict
            or bool(_MODEL_KEY.fullmatch(key))
            or names_a_model([found.key for found in tensors])
        )
        for found in tensors:
            found.in_model = is_model or found.record.name in PARAMETERS
        if is_model and isinstance(value, dict):
            self._state_dicts[path] = value

    def _module(
        self, module: InertObject, path: str, prefix: str, depth: int, above: tuple[int, ...]
    ) -> None:
        """A pickled `nn.Module`. One that is used twice is listed twice, as in its state dict."""
        limits.enforce(depth, limits.MAX_DEPTH, "the nesting of its pickle")
        limits.enforce(len(prefix), limits.MAX_NAME_LENGTH, "the length of a tensor's name")
        state = module.state
        members = _members(state.get("_non_persistent_buffers_set"))
        self._count(len(members) + len(state) + _MODULE_COST)
        transient = {name for name in members if type(name) is str}
        for part in _MODULE_PARTS:
            for key, value in children(state[part]):
                self._count(1)
                if is_tensor(value) and (found := self._add(path, prefix + key, value)):
                    found.in_model, found.is_transient = key not in transient, key in transient
                    self._found.append(found)
                elif _is_module(value) and id(value) not in above:
                    self._module(value, path, f"{prefix}{key}.", depth + 3, (*above, id(module)))
                elif type(value) in CONTAINERS and value and not is_tensor(value):
                    self._visit(value, join(path, prefix + key), key, depth + 3)
        self._seen.add(id(module))
        for key, value in children(state):
            if is_tensor(value) and (found := self._add(path, prefix + key, value)):
                found.is_transient = True
                self._found.append(found)
            elif key not in _MODULE_PARTS and type(value) in CONTAINERS and value:
                self._visit(value, join(path, prefix + key), key, depth + 2)

    def _add(self, group: str, key: str, record: InertObject) -> FoundTensor | None:
        self._tensors += 1
        limits.enforce(self._tensors, limits.MAX_TENSORS, "the number of its tensors")
        if len(group) + len(key) >= limits.MAX_NAME_LENGTH:
            raise LimitError("the length of a tensor's name", limits.MAX_NAME_LENGTH)
        views = views_of(record)
        return FoundTensor(group, key, record, views) if views else None

    def _count(self, entries: int) -> None:
        """Shared parts can be reached by more paths than the pickle has bytes."""
        self._entries += entries
        limits.enforce(self._entries, limits.MAX_PICKLE_OPCODES, "the number of values in its pickle")


def join(path: str, key: str) -> str:
    return f"{path}/{key}"[: limits.MAX_NAME_LENGTH] if path else key


def children(value: Any) -> Iterator[tuple[str, Any]]:
    """What a container holds, with each key as short text."""
    if isinstance(value, dict):
        if SKIPPED in value:
            raise SkippedError
        for position, (key, inner) in enumerate(value.items()):
            if type(key) is str:
                yield key[: limits.MAX_NAME_LENGTH], inner
            elif type(key) is int and abs(key) < 1 << 63:
                yield str(key), inner
            else:
                yield f"#{position}", inner
    elif type(value) in (list, tuple):
        for position, inner in enumerate(value):
            yield str(position), inner
    elif type(value) is InertObject:
        yield from children(value.entries or value.items)
        if type(value.state) in (dict, Ordered):
            yield from children(value.state)
        elif value.state is not None:
            yield "state", value.state
        if value.args:
            yield "args", value.args


def _is_module(value: Any) -> bool:
    state = value.state if type(value) is InertObject else None
    return isinstance(state, dict) and all(isinstance(state.get(part), dict) for part in _MODULE_PARTS)


def _members(names: Any) -> list[Any]:
    """Those of a set, which protocols before 4 pickle as a call on a list."""
    items = (names.args[0] if names.args else names.items) if type(names) is InertObject else None
    return items if type(items) is list else []


def _is_module_state(key: str, value: Any) -> bool:
    return ("." in key and not is_tensor(value)) or key == "_extra_state"


def _is_mixed_in(found: FoundTensor, beside_others: bool) -> bool:
    """A score or a history that stands among a model's own keys."""
    if "." in found.key or not names_a_record(found.key):
        return False
    return found.is_single or (beside_others and len(found.shape) == 1)


def _is_score(found: FoundTensor) -> bool:
    return len(found.shape) <= 1 and names_a_record(found.name)


def _may_be_learned(found: FoundTensor) -> bool:
    return found.views[""].fixed or (found.views[""].dtype in FLOATS and not found.is_single)
