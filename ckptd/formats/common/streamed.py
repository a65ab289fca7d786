"""Writes a zip archive one entry after another, for formats whose entries may be compressed."""

import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path


@contextmanager
def write_zip(out: Path) -> Iterator[Callable[..., None]]:
    with zipfile.ZipFile(out, "x") as archive:

        def add(name: str, size: int, compressed: bool, *parts: Iterable[memoryview]) -> None:
            info = zipfile.ZipInfo(name)
            # Known in advance, the size tells `zipfile` whether the entry needs 64-bit fields.
            info.file_size = size
            info.compress_type = zipfile.ZIP_DEFLATED if compressed else zipfile.ZIP_STORED
            with archive.open(info, "w") as entry:
                for block in chain(*parts):
                    entry.write(block)

        yield add
