import os
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import suppress

import pytest

from tests.support import wait_for


class Mount:
    """`point` shows `beneath` through bindfs. It gets no events for writes beneath, as on a network mount."""

    def __init__(self, home):
        self.beneath, self.point = home / "beneath", home / "mount"
        self.beneath.mkdir()
        self.point.mkdir()
        self._process = None

    def start(self):
        no_caches = "attr_timeout=0,entry_timeout=0"
        self._process = subprocess.Popen(["bindfs", "-f", "-o", no_caches, self.beneath, self.point])
        wait_for(lambda: os.path.ismount(self.point) or self._process.poll() is not None)
        if self._process.poll() is not None:
            pytest.skip("bindfs cannot mount here: it needs /dev/fuse")

    def hang(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def fail(self):
        """Every call now ends in ENOTCONN."""
        self._process.kill()
        self._process.wait()

    def stop(self):
        self.fail()
        subprocess.run(["fusermount", "-uz", self.point], capture_output=True)


@pytest.fixture
def mount(tmp_path, watch):
    """It ends before the daemons do, since a process that waits for a hung mount cannot be killed."""
    if not shutil.which("bindfs"):
        pytest.skip("bindfs is not installed")
    mounted = Mount(tmp_path)
    mounted.start()
    yield mounted
    mounted.stop()


class Manager:
    """systemd's end of the notify protocol."""

    def __init__(self, address):
        self.address = address
        self.messages = []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(address.replace("@", "\0"))
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        while data := self._socket.recv(4096):
            self.messages += data.decode().splitlines()

    def environment(self, **more):
        return {**os.environ, "NOTIFY_SOCKET": self.address, "WATCHDOG_USEC": "2000000", **more}

    @property
    def pings(self):
        return self.messages.count("WATCHDOG=1")

    @property
    def status(self):
        return next((each for each in self.messages[::-1] if each.startswith("STATUS=")), "")

    def close(self):
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.join()
        self._socket.close()


@pytest.fixture
def manager():
    listening = Manager(f"@ckptd-test-{os.urandom(8).hex()}")
    yield listening
    listening.close()
