"""What a directory and an object store have in common."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from ckptd.model.errors import CkptdError

# An object up to this size takes one request, and a larger one is sent and read in pieces of this size.
PART_BYTES = 8 << 20

Chunk = bytes | memoryview


class StoreError(CkptdError):
    """The store could not be reached, or did not do what was asked. What it holds is unknown."""


class RefusedError(StoreError):
    """Trying again will not help until the credentials or the location change."""


class ColdError(StoreError):
    """The object is there, but in a class of storage that cannot be read until it is restored."""


class OddKeyError(StoreError):
    """A directory cannot be listed, since someone has put an object there whose key the client refuses."""


class NotDurableError(RefusedError):
    """The directory is not where copies last, so those that were seen there do not count."""


class Entry(NamedTuple):
    size: int
    # Changes whenever the object is written.
    tag: str


class Store(Protocol):
    """Keys count from `location`. Any thread may call these."""

    @property
    def location(self) -> str: ...

    def put(self, key: str, chunks: Iterator[Chunk], size: int, like: Sequence[Path]) -> None:
        """The object appears whole or not at all. A file is made no more readable than those in `like`."""

    def copy(self, source: "Store", source_key: str, key: str, size: int) -> bool:
        """From another prefix of the same store, or from this one. False if the copy must be read back."""

    def names(self) -> list[str]:
        """The directories just below the location."""

    def checks(self, size: int) -> bool:
        """Whether a `put` of this size fails if other bytes arrive than were sent. If not, read it back."""

    def read(self, key: str, start: int, end: int) -> Chunk:
        """Less where the object ends sooner. Raises FileNotFoundError if there is no such object."""

    def entry(self, key: str) -> Entry | None: ...

    def entries(self, directory: str = "") -> dict[str, Entry]:
        """All objects below a directory, at any depth."""

    def delete(self, keys: Sequence[str]) -> None:
        """Those that are not there are passed over."""

    def abort(self, sizes: dict[str, int]) -> None:
        """Free what an interrupted `put` of these keys, with these sizes, has left."""


def parts_of(store: Store, key: str, size: int) -> Iterator[Chunk]:
    return (store.read(key, start, min(size, start + PART_BYTES)) for start in range(0, size, PART_BYTES))
