"""Keeps a daemon running beside the command, and starts it again if it dies or hangs."""

import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress

# The daemon's standard input is a socket: it reads the news there, a line each, and writes signs of life.
# The command's output is on this descriptor.
OUTPUT_FD = 3
# The words of the news: a signal has come; the command has ended; it succeeded; other ranks' commands go on;
# nothing writes to the run.
SIGNALLED, ENDED, SUCCEEDED, NOT_LAST, AT_REST = "signalled", "ended", "succeeded", "not-last", "at-rest"

# It doubles after each hang, so that a daemon on a slow file system gets to start in the end.
_FIRST_PATIENCE = 15.0
_LONGEST_PAUSE = 60.0
_MOST_STARTS_AFTER_END = 8


class Keeper:
    def __init__(self, arguments: list[str], output: int, say: Callable[[str], None]) -> None:
        self._arguments, self._output, self._say = arguments, output, say
        self.pid = 0
        # After the end: whether the mirror has all that it wants. None until a daemon has answered.
        self.is_mirrored: bool | None = None
        self._socket: socket.socket | None = None
        self._news = b""
        self._patience, self._silent_for, self._ticked_at = _FIRST_PATIENCE, 0.0, time.monotonic()
        self._pause = self._start_at = 0.0
        self._starts_left: int | None = None

    def tell(self, *words: str) -> None:
        """A daemon that starts later is told the latest news."""
        if ENDED in words and self._starts_left is None:
            self._starts_left, self._pause, self._start_at = _MOST_STARTS_AFTER_END, 0.0, 0.0
        self._news = f"{' '.join(words)}\n".encode()
        self._send()

    def _send(self) -> None:
        if self._socket:
            with suppress(OSError):
                self._socket.send(self._news)

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._silent_for = 0.0
        self._send()
        actions = [
            (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
            (os.POSIX_SPAWN_DUP2, 2, 1),
            (os.POSIX_SPAWN_DUP2, self._output, OUTPUT_FD),
        ]
        with theirs:
            # It inherits the blocked signals, so none can end it while it starts.
            self.pid = os.posix_spawn(
                self._arguments[0], self._arguments, os.environ, file_actions=actions, setsid=True
            )

    def tick(self) -> None:
        # Time for which the whole job was suspended does not count.
        before, self._ticked_at = self._ticked_at, time.monotonic()
        self._silent_for += min(1.0, self._ticked_at - before)
        if self._socket:
            with suppress(OSError):
                if self._socket.recv(4096):
                    self._silent_for = 0.0
            if self._silent_for > self._patience:
                self._patience *= 2
                self._replace("hangs")
        elif self.is_mirrored is None and self._ticked_at >= self._start_at:
            try:
                self._start()
            except OSError as error:
                self._replace(f"could not start ({error.strerror})", is_at_fault=True)

    def reaped(self, status: int) -> None:
        if self._starts_left is not None and status in (0, os.EX_TEMPFAIL):
            self.is_mirrored = status == 0
            self._let_go()
        else:
            self._replace(f"ended with status {status}", is_at_fault=status > 0)

    def _let_go(self) -> None:
        if self.pid:
            # Its workers are in its group.
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        if self._socket:
            self._socket.close()
        self.pid, self._socket = 0, None

    def _replace(self, why: str, *, is_at_fault: bool = False) -> None:
        self._let_go()
        if self._starts_left == 0:
            self.is_mirrored = False
            self._say(f"the daemon {why}, and is given up")
            return
        if self._starts_left is None:
            self._pause = min(_LONGEST_PAUSE, 2 * self._pause + 1) if is_at_fault else 0.0
        else:
            self._starts_left -= 1
        self._start_at = time.monotonic() + self._pause
        self._say(f"the daemon {why}, and is started again")
