"""CRC-32s of tensors whose chunks pass through several threads, in any order."""

from collections.abc import Hashable
from typing import Generic, TypeVar

from zlib_ng import zlib_ng

TensorKey = TypeVar("TensorKey", bound=Hashable)


class Checksums(Generic[TensorKey]):
    def __init__(self) -> None:
        # This maps the end of each unbroken stretch to its start and its CRC. No two threads share an entry.
        self._stretches: dict[tuple[TensorKey, int], tuple[int, int]] = {}

    def add(self, key: TensorKey, start: int, data: memoryview) -> None:
        first, crc = self._stretches.pop((key, start), (start, 0))
        self._stretches[key, start + len(data)] = first, zlib_ng.crc32(data, crc)

    def finish(self) -> dict[TensorKey, int]:
        """The CRC of all that was added for each key since the last call."""
        crcs: dict[TensorKey, int] = {}
        for (key, end), (start, crc) in sorted(self._stretches.items(), key=lambda item: item[1]):
            crcs[key] = zlib_ng.crc32_combine(crcs[key], crc, end - start) if start else crc
        self._stretches.clear()
        return crcs
