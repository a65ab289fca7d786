"""Starts the command, passes signals on to it, and waits for it and then for the daemon."""

import os
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from ckptd.daemon.command.keeper import AT_REST, ENDED, NOT_LAST, SIGNALLED, SUCCEEDED, Keeper
from ckptd.daemon.command.output import Backlog, Stream
from ckptd.daemon.command.ranks import Ranks, is_first_rank
from ckptd.daemon.command.witness import Witness
from ckptd.system.signals import JOB_SIGNALS

# These stay blocked and are waited for, which also works in process 1, where no signal has a default action.
AWAITED = {*JOB_SIGNALS, signal.SIGCHLD, signal.SIGWINCH}
_TICK = 0.25
# A scheduler that signals each process of a job has reached all of them within this time.
_SAME_SIGNAL_WITHIN = 0.25
# How long the command's children may go on after it. Those that a signal has reached may be saving.
_CHILDREN_END_WITHIN, _CHILDREN_SAVE_WITHIN = 0.5, 30.0


def _children_of(pid: int) -> list[int]:
    found = []
    for each in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError), open(f"/proc/{each}/stat", "rb") as status:
            # The parent follows the name, which may hold anything, and the state.
            found += [int(each)] * (int(status.read().rpartition(b")")[2].split()[1]) == pid)
    return found


class Relay:
    def __init__(self, daemon: list[str], ranks: Ranks, say: Callable[[str], None]) -> None:
        """The caller has blocked `AWAITED`."""
        self._ranks, self._backlog, self._witness = ranks, Backlog(), Witness()
        self._keeper = Keeper(daemon, self._backlog.reading, say)
        # Several ranks' lines in one log would look like restarts.
        kept = self._backlog if is_first_rank() else None
        # Where both go to one place, one stream keeps their order.
        targets = (1,) if os.path.sameopenfile(1, 2) else (1, 2)
        self._streams = [Stream(each, kept) for each in targets]
        self._pid = 0
        self._status: int | None = None
        self._news: list[str] = []
        # By signal: the command's children when it was passed on.
        self._children: dict[int, list[int]] = {}
        # The signals that are yet to be passed on, each with the time at which it came.
        self._pending: list[tuple[int, float]] = []

    def start(self, command: list[str], environment: Mapping[str, str]) -> None:
        """The command stays in this process's group, and so keeps the terminal and its job control."""
        self._pid = os.posix_spawnp(
            command[0],
            command,
            environment,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, self._streams[0].writing, 1),
                (os.POSIX_SPAWN_DUP2, self._streams[-1].writing, 2),
            ],
            setsigmask=(),
            # Python ignores these two.
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )
        self._witness.start()
        self._backlog.start()
        for stream in self._streams:
            os.close(stream.writing)
            stream.start()

    def wait(self) -> tuple[int, bool]:
        """Returns the command's status as a shell gives it, and whether the mirror has all that it wants."""
        while self._status is None:
            self._turn(_TICK)
        ended_at = time.monotonic()
        self._witness.look()
        is_shared = ended_at - self._witness.signalled_at < _CHILDREN_SAVE_WITHIN
        is_shared |= self._signal_orphans()
        deadline = ended_at + (_CHILDREN_SAVE_WITHIN if is_shared else _CHILDREN_END_WITHIN)
        while self._has_writers() and time.monotonic() < deadline:
            self._turn(0.01)
        is_last = self._ranks.leave()
        news = {ENDED: True, SUCCEEDED: self._status == 0, NOT_LAST: not is_last}
        news[AT_REST] = is_last and not self._has_writers()
        self._backlog.close()
        self._tell(*(word for word, holds in news.items() if holds))
        while self._keeper.is_mirrored is None:
            self._turn(_TICK)
        self._witness.stop()
        for stream in self._streams:
            stream.finish()
        return self._status if self._status >= 0 else 128 - self._status, self._keeper.is_mirrored

    def _signal_orphans(self) -> bool:
        """A shell dies of a signal and passes it on to nobody, so its trainer would go on unwatched."""
        number = -(self._status or 0)
        for child in self._children.get(number, ()):
            with suppress(OSError):
                os.kill(child, number)
        return bool(self._children.get(number))

    def _has_writers(self) -> bool:
        return any(stream.is_alive() for stream in self._streams)

    def _tell(self, *words: str) -> None:
        self._news = list(dict.fromkeys((*self._news, *words)))
        self._keeper.tell(*self._news)

    def _turn(self, seconds: float) -> None:
        self._keeper.tick()
        received = signal.sigtimedwait(AWAITED, 0.02 if self._pending else seconds)
        if received and received.si_signo == signal.SIGWINCH:
            for stream in filter(Stream.is_alive, self._streams):
                stream.resize()
            # The command may have asked for the size before it was set.
            self._send(signal.SIGWINCH)
        elif received and received.si_signo in JOB_SIGNALS:
            self._pending.append((received.si_signo, time.monotonic()))
            self._tell(SIGNALLED)
        self._reap()
        while self._pending and time.monotonic() - self._pending[0][1] > _SAME_SIGNAL_WITHIN:
            number, came_at = self._pending.pop(0)
            is_witnessed = self._witness.has_seen(number, came_at)
            # A command such as `timeout` makes a group of its own.
            if self._status is None and not (is_witnessed and os.getpgid(self._pid) == os.getpgrp()):
                self._children[number] = _children_of(self._pid)
                self._send(number)

    def _send(self, number: int) -> None:
        if self._status is None:
            with suppress(PermissionError):
                os.kill(self._pid, number)

    def _reap(self) -> None:
        """Process 1 also inherits every orphan of its container."""
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended[0], os.waitstatus_to_exitcode(ended[1])
                if pid == self._pid and self._status is None:
                    self._status = status
                elif pid == self._keeper.pid:
                    self._keeper.reaped(status)
                elif pid == self._witness.pid:
                    self._witness.reaped(status)
