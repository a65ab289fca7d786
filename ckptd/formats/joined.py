"""What the formats share whose model is joined from one file a rank. They are read, and never written."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NoReturn

from ckptd.formats.files import InputFile
from ckptd.formats.limits import CutShortError
from ckptd.formats.protocol import Values
from ckptd.formats.pytorch import open_container
from ckptd.formats.pytorch.views import views_of
from ckptd.formats.tensors import StoredTensor, Tensor
from ckptd.model.errors import UnsupportedError
from ckptd.model.run import Contents
from ckptd.model.text import printable


class RankFile:
    """One rank's torch file, from which tensors are taken one by one."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._container = open_container(stack.enter_context(InputFile(path)))
        if self._container.missing:
            raise CutShortError(f"{printable(path.name)}: {self._container.missing}")
        self.tree = self._container.tree
        self._taken: set[str] = set()

    def tensor(self, record: Any) -> Tensor:
        """The row-major data of a tensor in `tree`, which for a DTensor is this rank's part."""
        (view,) = views_of(record).values()
        if view.fixed or "conj" in view.encoding or "neg" in view.encoding:
            raise ValueError("a tensor is quantized or lazy")
        self._taken.add(view.key)
        blob, offset, _ = self._container.locate(view.key)
        strides = None if view.order == () else view.strides
        return StoredTensor(
            dtype=view.dtype, shape=view.shape, blob=blob, offset=offset + view.start, strides=strides
        )

    def verify(self) -> None:
        self._container.verify(self._taken)


class JoinedSource:
    """Its average is always an export. A full check reads the optimizer from the ranks' files one by one."""

    def __init__(self, tensors: Mapping[str, Tensor], files: Sequence[RankFile] = ()) -> None:
        self.tensors, self._files = tensors, files
        for file in files:
            # The tensors are all that is needed from now on, and a pickle's tree is large.
            file.tree = None

    def write(self, out: Path, contents: Contents, values: Values) -> NoReturn:
        raise UnsupportedError("ckptd does not write a file for each rank")

    def optimizer_tensors(self) -> dict[str, Tensor]:
        return {}

    def verify(self, rest: bool) -> None:
        for file in () if rest else self._files:
            file.verify()


def not_averaged(why: str) -> UnsupportedError:
    return UnsupportedError(f"its rank files are not averaged: {printable(why)[:300]}")


@contextmanager
def known_layout() -> Iterator[None]:
    """A pickle that is not laid out as expected may be another release's, so it does not count as damage."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise not_averaged(f"ckptd does not know their layout ({error!r})") from None
