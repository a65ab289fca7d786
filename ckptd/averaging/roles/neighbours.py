"""A model's tensors, grouped by the module that holds them."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cached_property

from ckptd.formats.common.dtypes import FLOATS
from ckptd.formats.common.names import packed_codes
from ckptd.formats.common.tensors import Shape, Tensor


def _cut(name: str) -> int:
    return max(name.rfind("."), name.rfind("/")) + 1


def leaf_of(name: str) -> str:
    """A tensor's name inside its module."""
    return name[_cut(name) :]


def is_real(tensor: Tensor) -> bool:
    return FLOATS.get(tensor.dtype) == tensor.dtype


class Neighbours:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors
        self.packed = packed_codes(tensors)
        self._modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in tensors.items():
            self._modules[name[: _cut(name)]][leaf_of(name)] = tensor

    def beside(self, name: str) -> Mapping[str, Tensor]:
        """The tensors of this one's module, itself included, by their names inside it."""
        return self._modules[name[: _cut(name)]]

    def has_twin(self, name: str) -> bool:
        """Whether its module has another tensor of the same shape."""
        return self._shapes[name[: _cut(name)], self.tensors[name].shape] > 1

    @cached_property
    def _shapes(self) -> Counter[tuple[str, Shape]]:
        return Counter((name[: _cut(name)], tensor.shape) for name, tensor in self.tensors.items())
