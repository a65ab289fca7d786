"""What every format's reader has in common, and the limits on what is read."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import PurePath
from typing import BinaryIO

from ckptd.config.sources import MetricSource
from ckptd.metrics.row import NUMBER, LogRow

HEAD_BYTES = 64 << 10
MAX_LINE_BYTES = 1 << 20
# Some formats are rewritten whole at each change, and so have to be read whole.
MAX_DOCUMENT_BYTES = 64 << 20
# Should an unfinished last line go on after all, the log is read anew. That is cheap only for a small one.
_MAX_UNFINISHED_BYTES = 1 << 20
_STDIO_BLOCK = 4096
_LINE_END = re.compile(r"\r\n?|\n")
_LAST_NUMBER = re.compile(r"[-+.,\deE]*\d[-+.,eE]*\Z")


class Head:
    """The start of a file, by which its format is recognised, and what the config says of the file."""

    def __init__(self, path: PurePath, data: bytes, source: MetricSource | None) -> None:
        self.path, self.data, self.suffix = path, data, path.suffix.lower()
        self.text = decoded(data).lstrip("\r\n")
        self.lines = [line for line in _LINE_END.split(self.text) if line.strip()]
        self.step, self.name = (source.step, source.name) if source else (None, None)
        self.regex = source.regex if source else None


class LogReader(ABC):
    """Reads one file from its start, in as many calls as it takes the file to grow."""

    # Several values at one step are parts of one score, never a sign of a restart.
    averages = False
    # Each metric may count its steps in a unit of its own.
    mixed_units = False
    # Scores are likely to be rounded for display.
    rounded = False

    def __init__(self, head: Head) -> None:
        self._step_column, self._name = head.step, head.name or head.path.stem
        # The bytes before this have been turned into rows.
        self.offset = 0
        # More rows can be read from `offset` on, if the file grows.
        self.resumable = True
        # What could not be read, and why.
        self.problem = ""

    @abstractmethod
    def rows(self, file: BinaryIO, size: int) -> Iterator[LogRow]:
        """The rows between `offset` and `size`."""


class DocumentReader(LogReader):
    """For a format that its writer replaces whole."""

    def rows(self, file: BinaryIO, size: int) -> Iterator[LogRow]:
        self.resumable = False
        if size > MAX_DOCUMENT_BYTES:
            self.problem = f"it is over {MAX_DOCUMENT_BYTES >> 20} MiB; log to JSON lines or CSV instead"
            return
        file.seek(0)
        yield from self.parse(file.read(size))

    @abstractmethod
    def parse(self, data: bytes) -> Iterator[LogRow]: ...


class LineReader(LogReader):
    """For a format with one row a line. A carriage return ends a line too, as in a progress bar."""

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self._previous = ""
        self._overlong = False

    @abstractmethod
    def parse(self, line: str) -> LogRow | None: ...

    def is_whole(self, line: str, previous: str) -> bool:
        """Whether a last line with no newline is finished: its last number is as long as the one above."""
        last, above = _LAST_NUMBER.search(line[-40:]), _LAST_NUMBER.search(previous[-40:])
        if last is None:
            return bool(previous) and above is None
        digits, model = (re.split(r"[.,]", found[0])[-1] if found else "" for found in (last, above))
        if not model or not re.fullmatch(NUMBER, digits) or ("e" in model.lower()) > ("e" in digits.lower()):
            return False
        return len(digits) >= min(len(model), 6) and ("." in last[0]) >= ("." in (above or last)[0])

    def rows(self, file: BinaryIO, size: int) -> Iterator[LogRow]:
        file.seek(self.offset)
        rest = b""
        while chunk := file.read(max(0, min(MAX_LINE_BYTES - len(rest), size - self.offset - len(rest)))):
            data = rest + chunk
            end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            lines, rest = _LINE_END.split(decoded(data[:end]))[:-1], data[end:]
            self.offset += end
            if self._overlong and lines:
                self._overlong = False
                del lines[0]
            if len(rest) >= MAX_LINE_BYTES:
                self.problem = f"a line of over {MAX_LINE_BYTES >> 20} MiB was skipped"
                self.offset += len(rest)
                self._overlong, rest = True, b""
            for line in lines:
                if line and (row := self.parse(line)):
                    self._previous = line
                    yield row
        # A buffered writer stops at the end of a block, wherever in a number that is.
        if rest and not self._overlong and size <= _MAX_UNFINISHED_BYTES and size % _STDIO_BLOCK:
            self.resumable = False
            line = decoded(rest)
            if self.is_whole(line.rstrip(), self._previous.rstrip()) and (row := self.parse(line)):
                yield row


def decoded(data: bytes) -> str:
    return data.decode("utf-8-sig", errors="replace")
