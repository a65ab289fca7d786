"""Takes the terminal over, and gives it back as it was."""

import io
import os
import sys
import termios
from collections import deque
from contextlib import ExitStack, redirect_stderr, suppress

from rich.console import Console, RenderableType
from rich.live import Live

_LOG_LINES_KEPT = 200


class _HeldLog(io.StringIO):
    """Log lines that would scribble over the view. The last of them are printed when it closes."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[str] = deque(maxlen=_LOG_LINES_KEPT)

    def write(self, line: str) -> int:
        self._lines.append(line)
        return len(line)

    def replay(self) -> None:
        sys.stderr.write("".join(self._lines.copy()))


def in_foreground() -> bool:
    try:
        return os.tcgetpgrp(1) == os.getpgrp()
    except OSError:
        # It is not this process's controlling terminal, so no shell is sharing it.
        return True


class Terminal:
    def __init__(self) -> None:
        self._console = Console()
        self._live: Live | None = None
        self._undo = ExitStack()

    def measure(self) -> Console:
        """Rich would believe COLUMNS and LINES, which do not follow a resize."""
        with suppress(OSError):
            if all(size := os.get_terminal_size(1)):
                self._console.size = size.columns, size.lines
        return self._console

    def _take(self) -> Live:
        if sys.stderr.isatty() and os.path.sameopenfile(1, 2):
            held = _HeldLog()
            self._undo.callback(held.replay)
            self._undo.enter_context(redirect_stderr(held))
        modes = termios.tcgetattr(1)
        # Flushing drops what was typed unseen, which the shell would otherwise run.
        self._undo.callback(termios.tcsetattr, 1, termios.TCSAFLUSH, modes)
        termios.tcsetattr(1, termios.TCSANOW, [*modes[:3], modes[3] & ~termios.ECHO, *modes[4:]])
        return self._undo.enter_context(
            Live(
                console=self._console,
                screen=True,
                auto_refresh=False,
                redirect_stdout=False,
                redirect_stderr=False,
            )
        )

    def paint(self, frame: RenderableType) -> None:
        # A terminal that has closed sends SIGHUP, on which the daemon stops.
        with suppress(OSError, termios.error):
            self._live = self._live or self._take()
            self._live.update(frame, refresh=True)

    def give_back(self) -> None:
        self._live = None
        with suppress(OSError, termios.error):
            self._undo.close()
