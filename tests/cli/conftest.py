import os
import shlex
import shutil
import subprocess
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support import CKPTD, wait_for


class Pane:
    """A shell in a tmux server of its own."""

    def __init__(self, directory):
        self._tmux = ["tmux", "-u", "-f", os.devnull, "-L", f"ckptd-test-{uuid.uuid4().hex}"]
        path = f"{Path(CKPTD).parent}:{os.environ['PATH']}"
        shell = shlex.join(["env", "-u", "NO_COLOR", f"PATH={path}", "PS1=$ ", "HISTFILE=", "bash", "--norc"])
        self.tmux("new-session", "-d", "-x", "80", "-y", "24", "-c", directory, shell)
        self.shell = psutil.Process(int(self.ask("pane_pid")))

    def tmux(self, *words):
        command = [*self._tmux, *map(str, words)]
        return subprocess.run(command, check=True, capture_output=True, encoding="utf-8").stdout

    def ask(self, variable):
        return self.tmux("display-message", "-p", f"#{{{variable}}}").strip()

    def type(self, line):
        self.tmux("send-keys", "-l", line)
        self.press("Enter")

    def press(self, key):
        self.tmux("send-keys", key)

    def screen(self, *flags):
        return self.tmux("capture-pane", "-p", *flags)

    def wait_for(self, *wanted):
        """Each is a text that the screen must hold, or a test of the screen."""

        def shown():
            screen = self.screen()
            return all(each(screen) if callable(each) else each in screen for each in wanted) and screen

        return wait_for(shown, lambda: f"{wanted} on\n{self.screen()}", timeout=60)

    def close(self):
        started = self.shell.children(recursive=True)
        self.tmux("kill-server")
        for process in started:
            with suppress(psutil.Error):
                process.kill()


@pytest.fixture
def pane(tmp_path):
    if not shutil.which("tmux"):
        pytest.skip("tmux is not installed")
    opened = Pane(tmp_path)
    yield opened
    opened.close()


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def odd_name():
    """Markup, mathtext, an escape, a newline, a quote and a byte that is not UTF-8."""
    return os.fsdecode(b"[bold]$\\x$\x1b[31m\n'\xff")
