"""Passes the command's output on, and offers a copy to the daemon without ever waiting for it."""

import os
import select
import termios
import threading
from contextlib import suppress

# The most that is kept for a daemon that does not read, as before the first save. The oldest is dropped.
_BACKLOG_BYTES = 2 << 20
_CHUNK = 1 << 16
# No pipe holds more, so what comes beyond this after the end is from a process that the command left behind.
_PIPE_BYTES = 1 << 20


def _write_all(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            select.select([], [fd], [])


class Backlog(threading.Thread):
    """Feeds a pipe. Its reading end stays open here, so that each daemon goes on where the last stopped."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.reading, self._writing = os.pipe()
        self._data = bytearray()
        self._changed = threading.Condition()
        self._is_closed = False

    def add(self, data: bytes) -> None:
        with self._changed:
            self._data += data
            if (excess := len(self._data) - _BACKLOG_BYTES) > 0:
                del self._data[: self._data.find(b"\n", excess) + 1 or excess]
            self._changed.notify()

    def close(self) -> None:
        """The pipe ends after what has been added so far."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._data or self._is_closed)
                chunk = bytes(self._data[: self._data.rfind(b"\n", 0, _CHUNK) + 1 or _CHUNK])
                del self._data[: len(chunk)]
            if not chunk:
                return os.close(self._writing)
            _write_all(self._writing, chunk)


class Stream(threading.Thread):
    """Stands in for standard output or standard error: a terminal for a terminal, and otherwise a pipe."""

    def __init__(self, target: int, backlog: Backlog | None) -> None:
        super().__init__(daemon=True)
        self._target, self._backlog = target, backlog
        self._finishing = os.eventfd(0, os.EFD_CLOEXEC)
        self._reading, self.writing = os.openpty() if os.isatty(target) else os.pipe()
        if os.isatty(target):
            settings = termios.tcgetattr(target)
            # The real terminal turns a newline into two characters, and this one must not do so too.
            settings[1] &= ~termios.OPOST
            termios.tcsetattr(self.writing, termios.TCSANOW, settings)
            self.resize()

    def resize(self) -> None:
        with suppress(termios.error):
            termios.tcsetwinsize(self._reading, termios.tcgetwinsize(self._target))

    def finish(self) -> None:
        """Returns once all that has been written so far is passed on."""
        os.eventfd_write(self._finishing, 1)
        self.join()

    def run(self) -> None:
        left, line = _PIPE_BYTES, b""
        # A terminal ends with an error. After a broken pipe, the command gets one too, as it would alone.
        with suppress(OSError), open(self._reading, "rb", buffering=0) as source:
            while left > 0:
                ready, _, _ = select.select([self._reading, self._finishing], [], [])
                if self._reading not in ready or not (chunk := source.read(_CHUNK)):
                    break
                left -= len(chunk) * (self._finishing in ready)
                if self._backlog:
                    # Only whole lines, so that the other stream never breaks into one.
                    line += chunk
                    end = len(line) if len(line) > _CHUNK else line.rfind(b"\n") + 1
                    self._backlog.add(line[:end])
                    line = line[end:]
                self._pass_on(chunk)
        if self._backlog and line:
            self._backlog.add(line + b"\n")

    def _pass_on(self, chunk: bytes) -> None:
        try:
            _write_all(self._target, chunk)
        except BrokenPipeError:
            raise
        except OSError:
            # A full disk or a closed terminal must not cost the trainer its last save.
            return
