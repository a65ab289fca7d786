"""CRC-32s of tensors whose chunks pass through several threads, in any order."""

from collections.abc import Hashable
from typing import Generic, TypeVar

from zlib_ng import zlib_ng

Key = TypeVar("Key", bound=Hashable)


class Checksums(Generic[Key]):
    def __init__(self) -> None:
        # Unbroken stretches by their end, each with its start and its CRC. No two threads touch one entry.
        self._stretches: dict[tuple[Key, int], tuple[int, int]] = {}

    def add(self, key: Key, start: int, data: memoryview) -> None:
        first, crc = self._stretches.pop((key, start), (start, 0))
        self._stretches[key, start + len(data)] = first, zlib_ng.crc32(data, crc)

    def finish(self) -> dict[Key, int]:
        """The CRC of all that was added for each key since the last call."""
        crcs: dict[Key, int] = {}
        for (key, end), (start, crc) in sorted(self._stretches.items(), key=lambda item: item[1]):
            crcs[key] = zlib_ng.crc32_combine(crcs[key], crc, end - start) if start else crc
        self._stretches.clear()
        return crcs
