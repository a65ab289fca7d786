"""Runs a user's command: an argument list, no shell, a time limit."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import IO

from ckptd.model.errors import CkptdError
from ckptd.model.text import duration_text

MAX_LINE_BYTES = 1_000_000
_SET_PARENT_DEATH_SIGNAL = 1

# As it was before any library set itself up here, for instance by hiding the GPUs.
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
    # Looked up before the fork, after which little is safe to do.
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    name = " ".join(arguments[:2])
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                arguments,
                cwd=directory,
                env=_ENVIRONMENT,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=errors,
                start_new_session=True,
                preexec_fn=(lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)) if prctl else None,
            )
        except OSError as error:
            raise CkptdError(
                f"cannot run {arguments[0]}: {error.strerror}; check the command's path"
            ) from None
        try:
            process.communicate(given, timeout=timeout or None)
        except BaseException as error:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
            if isinstance(error, subprocess.TimeoutExpired):
                raise CkptdError(
                    f"`{name}` was stopped at its time limit of {duration_text(timeout)}"
                ) from None
            raise
        if process.returncode:
            said = _last_line(errors)[:300]
            raise CkptdError(f"`{name}` exited with status {process.returncode}{': ' if said else ''}{said}")
        return _last_line(output)
