"""Supplies a format's writer with the output's values, a chunk at a time, on several threads."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from ckptd.averaging import pieces
from ckptd.averaging.checksums import Checksums
from ckptd.averaging.pieces import Chunk, OutputTensor
from ckptd.formats.dtypes import ITEM_SIZE
from ckptd.formats.files import reserve, write_at
from ckptd.formats.tensors import Tensor

if TYPE_CHECKING:
    from ckptd.averaging.arithmetic import ChunkAverager

ReportBytes = Callable[[int, int], None]


class Engine:
    """The `Values` of `ckptd.formats.protocol`."""

    def __init__(
        self,
        parts: Mapping[Tensor, Sequence[Tensor]],
        weights: Sequence[float],
        replacements: Mapping[Tensor, Tensor] | None = None,
        *,
        threads: int = 1,
        progress: ReportBytes | None = None,
        targets_exist: bool = True,
    ) -> None:
        """Each key of `parts` becomes the mean of its parts. Other tensors are replaced, or else copied.

        `targets_exist` is false where the keys only describe the output, and cannot be read.
        `progress` gets the bytes of the output that are done and due, on the caller's thread.
        """
        self._parts = parts
        self._weights = weights
        self._replacements = replacements or {}
        self.noticed = pieces.Noticed()
        self._threads = threads
        self._progress = progress
        self._targets_exist = targets_exist
        self._reader = pieces.ChunkReader()
        self._local = threading.local()
        self._lock = threading.Lock()
        self._done = 0
        self._due = sum(tensor.nbytes for tensor in parts)

    def place(self, fd: int, places: Sequence[tuple[Tensor, int]], *, checksums: bool = False) -> list[int]:
        outputs = [self._output(tensor, offset) for tensor, offset in places]
        written: Checksums[OutputTensor] = Checksums()

        def write(run: list[Chunk]) -> None:
            for chunk in run:
                data, size = self._compute(chunk), ITEM_SIZE[chunk.types[0]]
                for piece in chunk.pieces:
                    part, data = data[: piece.count * size], data[piece.count * size :]
                    write_at(fd, piece.output.offset + piece.start * size, part)
                    if checksums:
                        written.add(piece.output, piece.start * size, part)

        reserve(fd, max((offset + tensor.nbytes for tensor, offset in places), default=0))
        shared = all(output.access == "random" for output in outputs)
        self._in_threads(pieces.runs(outputs), write, self._threads if shared else 1)
        self._reader.finish()
        crcs = written.finish()
        return [crcs.get(output, 0) for output in outputs] if checksums else []

    def chunks(self, tensor: Tensor) -> Iterator[memoryview]:
        for run in pieces.runs([self._output(tensor)]):
            yield from map(self._compute, run)
            self.report()
        self._reader.finish()

    def whole(self, tensor: Tensor) -> bytearray:
        data = bytearray(tensor.nbytes)
        done = 0
        for chunk in self.chunks(tensor):
            data[done : done + len(chunk)] = chunk
            done += len(chunk)
        return data

    def report(self, finished: bool = False) -> None:
        if self._progress:
            self._progress(self._due if finished else min(self._done, self._due), self._due)

    def _output(self, tensor: Tensor, offset: int = 0) -> OutputTensor:
        return OutputTensor(self._replacements.get(tensor, tensor), self._parts.get(tensor, ()), offset)

    def _compute(self, chunk: Chunk) -> memoryview:
        if len(chunk.types) == 1:
            data = memoryview(bytearray(chunk.count))
            self._reader.read(chunk, 0, data)
            return data
        data = self._averager(chunk.count).average(chunk)
        with self._lock:
            self._done += len(data)
        return data

    def _averager(self, count: int) -> "ChunkAverager":
        from ckptd.averaging.arithmetic import ChunkAverager

        if count > pieces.CHUNK:  # a whole tensor, whose buffers are not worth keeping
            return ChunkAverager(self._reader, self._weights, self._targets_exist, self.noticed, count)
        if not hasattr(self._local, "averager"):
            self._local.averager = ChunkAverager(
                self._reader, self._weights, self._targets_exist, self.noticed
            )
        averager: ChunkAverager = self._local.averager
        return averager

    def _in_threads(
        self, runs: Iterator[list[Chunk]], write: Callable[[list[Chunk]], None], threads: int
    ) -> None:
        """Work through the runs on the caller's thread and on helpers. A failure in one stops them all."""
        stop = threading.Event()

        def work(reports: bool) -> None:
            try:
                while not stop.is_set():
                    with self._lock:
                        run = next(runs, None)
                    if run is None:
                        return
                    write(run)
                    if reports:
                        self.report()
            finally:
                stop.set()

        with ThreadPoolExecutor(max(1, threads - 1)) as pool:
            helpers = [pool.submit(work, False) for _ in range(threads - 1)]
            work(True)
            for helper in helpers:
                helper.result()
