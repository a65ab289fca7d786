"""The CRC-32 of a tensor whose chunks pass through several threads, in any order."""

import threading

from msgspec import Struct
from zlib_ng import zlib_ng

_LOCK = threading.Lock()


class Checksummed(Struct, eq=False, kw_only=True):
    keeps_crc: bool = False
    # The CRC of the first `summed` bytes.
    crc: int = 0
    summed: int = 0
    # The size and the CRC of each chunk that has come before its turn, by its start.
    early: dict[int, tuple[int, int]] | None = None

    def add_crc(self, start: int, size: int, crc: int) -> None:
        with _LOCK:
            self.early = early = self.early or {}
            early[start] = size, crc
            while self.summed in early:
                size, crc = early.pop(self.summed)
                self.crc = zlib_ng.crc32_combine(self.crc, crc, size) if self.summed else crc
                self.summed += size
