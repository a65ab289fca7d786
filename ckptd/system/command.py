"""Runs a user's command: an argument list, no shell, a time limit."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from typing import IO

from ckptd.model.errors import CkptdError
from ckptd.model.text import duration_text

MAX_LINE_BYTES = 1_000_000
# This reads the number of a process group, and kills that group when its input ends. The kernel ends the
# input however this process dies, so neither a command nor its children outlive ckptd.
_GUARD = ("/bin/sh", "-c", 'read group && { read _; kill -s KILL -- "-$group"; }')
# The environment is copied before any library changes it, for instance to hide the GPUs.
_ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("NOTIFY_SOCKET", "WATCHDOG_"))
}


def _last_line(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - MAX_LINE_BYTES))
    lines = file.read().decode(errors="replace").strip().splitlines()
    return lines[-1].strip() if lines else ""


def run_command(
    arguments: Sequence[str], directory: str | os.PathLike[str] | None, timeout: float, given: bytes = b""
) -> str:
    """Returns the last line that it printed. `given` is its standard input."""
    name = " ".join(arguments[:2])
    with (
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(_GUARD, stdin=subprocess.PIPE, text=True, start_new_session=True) as guard,
    ):
        try:
            process = subprocess.Popen(
                arguments,
                cwd=directory,
                env=_ENVIRONMENT,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
        except OSError as error:
            raise CkptdError(
                f"cannot run {arguments[0]}: {error.strerror}; check the command's path"
            ) from None
        print(process.pid, file=guard.stdin, flush=True)
        try:
            process.communicate(given, timeout=timeout or None)
        except subprocess.TimeoutExpired:
            guard.communicate()
            process.communicate()
            raise CkptdError(f"`{name}` was stopped at its time limit of {duration_text(timeout)}") from None
        guard.kill()
        if process.returncode:
            said = _last_line(errors)[:300]
            raise CkptdError(f"`{name}` exited with status {process.returncode}{': ' if said else ''}{said}")
        return _last_line(output)
