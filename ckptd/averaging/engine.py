"""Supplies a format's writer with the output's values, a chunk at a time, on several threads."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext

from ckptd.averaging import pieces
from ckptd.averaging.arithmetic import ChunkAverager, suits_kernel
from ckptd.averaging.checksums import Checksums
from ckptd.averaging.pieces import Chunk, OutputTensor
from ckptd.formats.dtypes import ITEM_SIZE
from ckptd.formats.files import reserve, write_at
from ckptd.formats.tensors import Tensor
from ckptd.system.libraries import load_torch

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
                for piece, part in chunk.split(data):
                    write_at(fd, piece.output.offset + piece.start * size, part)
                    if checksums:
                        written.add(piece.output, piece.start * size, part)

        reserve(fd, max((offset + tensor.nbytes for tensor, offset in places), default=0))
        shared = all(output.access == "random" for output in outputs)
        with _prepared_for(outputs):
            self._in_threads(pieces.runs(outputs), write, self._threads if shared else 1)
        self._reader.finish()
        crcs = written.finish()
        return [crcs.get(output, 0) for output in outputs] if checksums else []

    def chunks(self, tensor: Tensor) -> Iterator[memoryview]:
        outputs = [self._output(tensor)]
        for run in pieces.runs(outputs):
            for chunk in run:
                with _prepared_for(outputs):
                    data = self._compute(chunk)
                yield data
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

    def _averager(self, count: int) -> ChunkAverager:
        averager: ChunkAverager = getattr(self._local, "averager", None) or ChunkAverager(
            self._reader, self._weights, self._targets_exist, self.noticed
        )
        # The buffer for a whole tensor is not worth keeping.
        self._local.averager = averager if count <= pieces.CHUNK else None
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


def _prepared_for(outputs: Sequence[OutputTensor]) -> AbstractContextManager[None]:
    """Sets up the twin on the caller's thread, unless the kernel takes all of these."""
    kinds = {(output.types, output.chunk_size) for output in outputs if output.parts}
    if all(suits_kernel(*kind) for kind in kinds):
        return nullcontext()
    load_torch()
    from ckptd.averaging.twin import single_threaded

    return single_threaded()
