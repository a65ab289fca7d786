"""Tells whether a signal went to the whole job, which the signal itself does not say.

An idle `cat` dies of any signal to the group or to every process, and of none to ckptd alone. A command that
got the signal itself must not get it a second time from ckptd.
"""

import math
import os
import signal
import socket
import time
from contextlib import suppress

from ckptd.system.signals import JOB_SIGNALS

# On a busy machine, the witness's signal and ckptd's own may be noticed this far apart.
_NOTICED_WITHIN = 2.0


class Witness:
    def __init__(self) -> None:
        self.pid = 0
        # When a signal last ended it.
        self.signalled_at = -math.inf
        self._socket: socket.socket | None = None
        # Each signal that has ended it and has not been asked about, with its time.
        self._seen: list[tuple[int, float]] = []

    def start(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_NOTICED_WITHIN)
        actions = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), fd) for fd in (0, 1, 2)]
        # With no witness, every signal counts as sent to ckptd alone.
        with theirs, suppress(OSError):
            self.pid = os.posix_spawnp(
                "cat", ["cat"], {}, file_actions=actions, setsigmask=(), setsigdef=JOB_SIGNALS
            )

    def reaped(self, status: int) -> None:
        self.pid = 0
        self.stop()
        if -status in JOB_SIGNALS:
            self.signalled_at = time.monotonic()
            self._seen.append((-status, self.signalled_at))
        if status < 0:
            self.start()

    def _is_dying(self) -> bool:
        """One that has been signalled echoes nothing, however long it has to wait for the processor."""
        if not (self.pid and self._socket):
            return False
        try:
            self._socket.send(b".")
            return not self._socket.recv(64)
        except OSError as error:
            return isinstance(error, ConnectionError)

    def look(self) -> None:
        if self._is_dying():
            self.reaped(os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1]))

    def has_seen(self, number: int, came_at: float) -> bool:
        self.look()
        self._seen = [each for each in self._seen if each[1] > came_at - _NOTICED_WITHIN]
        if found := next((each for each in self._seen if each[0] == number), None):
            self._seen.remove(found)
        return found is not None

    def stop(self) -> None:
        if self._socket:
            self._socket.close()
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
