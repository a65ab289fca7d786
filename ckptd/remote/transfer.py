"""Moves the bytes of files to and from a store, and hashes them on the way, in a bounded amount of memory."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, TypeVar

from msgspec.structs import replace
from xxhash import xxh3_128

from ckptd.model.errors import DamagedError
from ckptd.remote.manifest import CopiedFile
from ckptd.remote.protocol import PART_BYTES, Chunk, Store

T = TypeVar("T")
# By offset: the bytes that the copy has there.
Patches = Mapping[int, bytes]

_READ_BYTES = 1 << 20
_RANGES_AT_ONCE = 6
_MAX_THREADS, _SMALL_BYTES_IN_FLIGHT = 16, 48 << 20


class Meter:
    """Counts the bytes that move in one direction, and holds them to `rate` a second."""

    def __init__(self, rate: int | None = None, report: Callable[[int], None] = lambda _: None) -> None:
        self._rate, self._report = rate, report
        self._free_at = 0.0
        self._lock = threading.Lock()

    def __call__(self, count: int) -> None:
        with self._lock:
            self._report(count)
            if not self._rate:
                return
            now = time.monotonic()
            # The time that moving the last bytes took counts towards these, but a long pause does not.
            start = max(self._free_at, now - _READ_BYTES / self._rate) if self._free_at else now
            self._free_at = until = start + count / self._rate
        time.sleep(max(0.0, until - now))


def for_each(files: Sequence[CopiedFile], action: Callable[[CopiedFile], T]) -> list[T]:
    """Small files go side by side. A large one goes alone, since its own parts go side by side."""
    small = [file for file in files if file.size <= PART_BYTES]
    results = {}
    if len(small) > 1:
        largest = max(1, *(file.size for file in small))
        pool = ThreadPoolExecutor(min(_MAX_THREADS, _SMALL_BYTES_IN_FLIGHT // largest))
        try:
            results = dict(zip(small, pool.map(action, small), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
    return [results[file] if file in results else action(file) for file in files]


def _ranges(store: Store, key: str, start: int, size: int) -> Iterator[Chunk]:
    """An object's bytes from `start`, in order. The next ranges are under way meanwhile."""
    if size - start <= PART_BYTES:
        yield from [store.read(key, start, size)] if start < size else ()
        return
    pool = ThreadPoolExecutor(_RANGES_AT_ONCE)
    try:
        coming: deque[Future[Chunk]] = deque()
        for offset in range(start, size, PART_BYTES):
            coming.append(pool.submit(store.read, key, offset, min(size, offset + PART_BYTES)))
            if len(coming) == _RANGES_AT_ONCE:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _hashed(reader: BinaryIO, meter: Meter) -> xxh3_128:
    found = xxh3_128()
    while chunk := reader.read(_READ_BYTES):
        found.update(chunk)
        meter(len(chunk))
    return found


def hash_of(reader: BinaryIO) -> str:
    return _hashed(reader, Meter()).hexdigest()


def patched(chunk: bytes, offset: int, patches: Patches) -> bytes:
    """`offset` is where the chunk begins in its file."""
    for at, new in patches.items():
        start, end = max(at, offset), min(at + len(new), offset + len(chunk))
        if start < end:
            chunk = chunk[: start - offset] + new[start - at : end - at] + chunk[end - offset :]
    return chunk


def send(
    store: Store, key: str, file: CopiedFile, reader: BinaryIO, like: Path, meter: Meter, patches: Patches
) -> CopiedFile:
    """Store up to `file.size` bytes. Returns the file with the size and the hash of what was sent."""
    sent, count = xxh3_128(), 0
    failures: list[OSError] = []

    def chunks() -> Iterator[Chunk]:
        nonlocal count
        try:
            while chunk := reader.read(min(_READ_BYTES, file.size - count)):
                sent.update(chunk := patched(chunk, count, patches))
                count += len(chunk)
                meter(len(chunk))
                yield chunk
        except OSError as error:
            # An error inside an iterator does not come back out of every store's client as it was.
            failures.append(error)

    store.put(key, chunks(), file.size, [like])
    if failures:
        raise failures[0]
    return replace(file, size=count, xxh128=sent.hexdigest())


def is_intact(store: Store, key: str, file: CopiedFile, meter: Meter) -> bool:
    """Read an object that is known to have the file's size, and compare its hash."""
    found = xxh3_128()
    for chunk in _ranges(store, key, 0, file.size):
        found.update(chunk)
        meter(len(chunk))
    return found.hexdigest() == file.xxh128


def receive(store: Store, key: str, file: CopiedFile, partial: BinaryIO, meter: Meter) -> None:
    """Complete a file that holds the start of an object or nothing. It is emptied if its hash is wrong."""
    found = _hashed(partial, meter)
    had = partial.tell()
    for chunk in _ranges(store, key, had, file.size):
        found.update(chunk)
        partial.write(chunk)
        if file.size > PART_BYTES:
            # This starts the writing out, so that the sync at the end has little left to wait for.
            os.posix_fadvise(partial.fileno(), partial.tell() - len(chunk), 0, os.POSIX_FADV_DONTNEED)
        meter(len(chunk))
    if found.hexdigest() == file.xxh128 and partial.tell() == file.size:
        return
    partial.seek(0)
    partial.truncate()
    if not had:
        raise DamagedError(f"{store.location}/{key} is damaged: its hash is not the one in its manifest")
    # It may be the earlier attempt's bytes that are wrong, as after a power cut.
    receive(store, key, file, partial, meter)
