"""One pass over the inputs, on several threads, with reads in flight ahead of them."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

from zlib_ng import zlib_ng

from ckptd.averaging import pieces
from ckptd.averaging.arithmetic import ChunkAverager, prepared_for
from ckptd.averaging.pieces import Bundle, Chunk, Span
from ckptd.averaging.requests import Request
from ckptd.system.libraries import never_step_out

# This much of the inputs is asked of the disk before it is needed.
READ_AHEAD = 16 << 20
# Asking ahead for less than this costs more than it saves.
_LEAST_SPAN = 16 << 10
# Python does most of the work on a chunk of this many tensors, and two threads at it only fight for the GIL.
_MANY_PIECES = 32

# Some chunks, and their spans that were not in the page cache.
Run = tuple[list[Chunk], list[Span]]


def _read_ahead(bundles: Sequence[Bundle]) -> Iterator[Run]:
    waiting: deque[tuple[Run, int]] = deque()
    ahead = 0
    for chunks in pieces.runs(bundles):
        spans = (span for chunk in chunks for row in chunk.spans for span in row)
        cold = [
            span
            for span in spans
            if span.file
            and span.end - span.start >= _LEAST_SPAN
            and span.file.read_ahead(span.start, span.end)
        ]
        size = sum(chunk.count for chunk in chunks) * chunks[0].layout.width
        waiting.append(((chunks, cold), size))
        ahead += size
        while waiting and ahead - waiting[0][1] >= READ_AHEAD:
            run, size = waiting.popleft()
            ahead -= size
            yield run
    yield from (run for run, _ in waiting)


def _release(spans: Sequence[Span]) -> None:
    for span in spans:
        if span.file:
            span.file.release(span.start, span.end)


def chunks_of(request: Request, averager: ChunkAverager) -> Iterator[memoryview]:
    """One request's output from start to end, on the caller's thread."""
    bundles = pieces.bundles([request], are_shared=False)
    for chunks, cold in _read_ahead(bundles):
        for chunk in chunks:
            with prepared_for(bundles):
                (data,) = averager.outputs(chunk)
            yield data
        _release(cold)


def _write(chunk: Chunk, index: int, data: memoryview) -> None:
    """Pieces that follow each other in the file as well are written at once."""
    size = len(data) // chunk.count
    file, offset, start, end = None, 0, 0, 0
    for piece, part in chunk.split(data):
        output = piece.bundle.outputs[index]
        if output.keeps_crc:
            output.add_crc(piece.start * size, len(part), zlib_ng.crc32(part))
        at = output.offset + piece.start * size
        if output.file is not file or at != offset + end - start:
            if file:
                file.write(offset, data[start:end])
            file, offset, start = output.file, at, end
        end += len(part)
    if file:
        file.write(offset, data[start:end])


def perform(
    requests: Sequence[Request], threads: int, report: Callable[[float], None], are_shared: bool = False
) -> None:
    """Work on the caller's thread, which `report`s the share that is done, and on helpers.

    A failure in one thread stops them all.
    """
    bundles = pieces.bundles(requests, are_shared)
    runs = _read_ahead(bundles)
    due, taken = sum(bundle.count for bundle in bundles), 0
    taking, one_at_a_time, stop = threading.Lock(), threading.Lock(), threading.Event()

    def work(reports: bool) -> None:
        nonlocal taken
        averager = ChunkAverager()
        try:
            while not stop.is_set():
                with taking:
                    chunks, cold = next(runs, ([], []))
                    taken += sum(chunk.count for chunk in chunks)
                if not chunks:
                    return
                with one_at_a_time if len(chunks[0].pieces) > _MANY_PIECES else nullcontext():
                    for chunk in chunks:
                        for index, data in enumerate(averager.outputs(chunk)):
                            _write(chunk, index, data)
                _release(cold)
                if reports:
                    report(taken / due)
        finally:
            stop.set()

    helpers = threads - 1 if all(bundle.access == "random" for bundle in bundles) else 0
    if helpers < 1:
        with prepared_for(bundles):
            work(True)
        return
    # Imported here, since `ckptd latest` needs no helpers and has to start quickly.
    from concurrent.futures import ThreadPoolExecutor

    with prepared_for(bundles), ThreadPoolExecutor(helpers, initializer=never_step_out) as pool:
        started = [pool.submit(work, False) for _ in range(helpers)]
        work(True)
        for helper in started:
            helper.result()
