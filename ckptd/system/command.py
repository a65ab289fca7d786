"""Runs a user's command: an argument list, no shell, a time limit."""

import os
import subprocess
import threading
from collections.abc import Sequence

from ckptd.model.errors import CkptdError
from ckptd.model.text import duration_text

MAX_LINE_BYTES = 1_000_000
_DRAINS_WITHIN = 2.0
# This reads the number of a process group, and kills that group when its input ends. The kernel ends the
# input however this process dies, so neither a command nor its children outlive ckptd.
_GUARD = ("/bin/sh", "-c", 'read group && { read _; kill -s KILL -- "-$group" 2>/dev/null; }')
# The environment is copied before any library changes it, for instance to hide the GPUs.
_ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("NOTIFY_SOCKET", "WATCHDOG_"))
}


class _Tail(threading.Thread):
    """Reads a pipe to its end, and keeps only the last of it."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._reading, self.writing = os.pipe()
        self._data = b""
        self.start()

    def run(self) -> None:
        with open(self._reading, "rb", buffering=0) as pipe:
            while chunk := pipe.read(MAX_LINE_BYTES):
                self._data = (self._data + chunk)[-MAX_LINE_BYTES:]

    def last_line(self) -> str:
        # A child that has left the process group may hold the pipe open.
        self.join(_DRAINS_WITHIN)
        lines = self._data.decode(errors="replace").strip().splitlines()
        return lines[-1].strip() if lines else ""


def run_command(
    arguments: Sequence[str],
    directory: str | os.PathLike[str] | None,
    timeout: float,
    given: bytes = b"",
    *,
    ends_children: bool = False,
) -> str:
    """Returns the last line that it printed. `given` is its standard input."""
    name = " ".join(arguments[:2])
    with subprocess.Popen(_GUARD, stdin=subprocess.PIPE, text=True, start_new_session=True) as guard:
        output, errors = _Tail(), _Tail()
        try:
            process = subprocess.Popen(
                arguments,
                cwd=directory,
                env=_ENVIRONMENT,
                stdin=subprocess.PIPE,
                stdout=output.writing,
                stderr=errors.writing,
                start_new_session=True,
            )
        except OSError as error:
            raise CkptdError(
                f"cannot run {arguments[0]}: {error.strerror}; check the command's path"
            ) from None
        finally:
            os.close(output.writing)
            os.close(errors.writing)
        print(process.pid, file=guard.stdin, flush=True)
        try:
            process.communicate(given, timeout=timeout or None)
        except subprocess.TimeoutExpired:
            guard.communicate()
            process.communicate()
            raise CkptdError(f"`{name}` was stopped at its time limit of {duration_text(timeout)}") from None
        if ends_children:
            guard.communicate()
        guard.kill()
        if process.returncode:
            said = errors.last_line()[:300]
            raise CkptdError(f"`{name}` exited with status {process.returncode}{': ' if said else ''}{said}")
        return output.last_line()
