"""Fetches the parts of the inputs that are not in the page cache, several at a time and ahead of need.

They go straight into buffers of ckptd's own, so they push nothing of the trainer's out of the cache.
"""

import mmap
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Self

from msgspec import Struct

from ckptd.averaging.pieces import Chunk
from ckptd.formats.common.files import PAGE

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

# This much is asked for beyond the runs that threads are working on, in this many reads at a time.
_AHEAD, _IN_FLIGHT = 16 << 20, 8
# Handing a shorter read to another thread costs more than it saves.
_LEAST_SPAN = 16 << 10
_HUGE_PAGE = 2 << 20


class Run(Struct):
    chunks: list[Chunk]
    # The bytes of all its inputs, and where those are fetched to that were not cached.
    size: int
    buffer: mmap.mmap | None = None


class ReadAhead:
    """An iterator over runs, for one thread at a time. Leaving it waits for the reads that have started."""

    def __init__(self, runs: Iterable[list[Chunk]]) -> None:
        self._runs = iter(runs)
        self._waiting: deque[Run] = deque()
        self._ahead = 0
        self._free: list[mmap.mmap] = []
        self._pool: ThreadPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def __iter__(self) -> Iterator[Run]:
        return self

    def __next__(self) -> Run:
        while not self._waiting or self._ahead - self._waiting[0].size < _AHEAD:
            if (chunks := next(self._runs, None)) is None:
                break
            self._waiting.append(run := self._started(chunks))
            self._ahead += run.size
        if not self._waiting:
            raise StopIteration
        self._ahead -= self._waiting[0].size
        return self._waiting.popleft()

    def done(self, run: Run) -> None:
        """Its buffer can be used again. Any thread may call this."""
        if run.buffer:
            self._free.append(run.buffer)

    def _started(self, chunks: list[Chunk]) -> Run:
        run = Run(chunks, sum(chunk.count for chunk in chunks) * chunks[0].layout.width)
        cold = [
            (span.file, span, ((span.end - span.start) // PAGE + 2) * PAGE)
            for chunk in chunks
            for row in chunk.spans
            for span in row
            if span.file
            and span.end - span.start >= _LEAST_SPAN
            and span.file.is_missing(span.start, span.end)
        ]
        if not cold:
            return run
        # Imported here, since `ckptd latest` has to start quickly.
        from concurrent.futures import ThreadPoolExecutor

        self._pool = self._pool or ThreadPoolExecutor(_IN_FLIGHT)
        run.buffer = self._buffer(sum(room for _, _, room in cold))
        rest = memoryview(run.buffer)
        for file, span, room in cold:
            span.fetched = self._pool.submit(file.read_uncached, span.start, span.end, rest[:room])
            rest = rest[room:]
        return run

    def _buffer(self, size: int) -> mmap.mmap:
        if self._free and len(buffer := self._free.pop()) >= size:
            return buffer
        buffer = mmap.mmap(-1, size + -size % _HUGE_PAGE, mmap.MAP_PRIVATE)
        # A disk fills memory that is all of a piece with fewer requests.
        with suppress(OSError, AttributeError):
            buffer.madvise(mmap.MADV_HUGEPAGE)
        return buffer
