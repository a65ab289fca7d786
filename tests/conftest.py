import gc
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import Phase, settings

from tests import support
from tests.inprocess import Clock, DaemonThread
from tests.support import Daemon, memory

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
# Shrinking a history on a real disk takes minutes: `--hypothesis-profile no-shrink` reports it as it is.
settings.register_profile("no-shrink", settings.get_profile("seeded"), phases=[Phase.generate])
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=25)
settings.load_profile("seeded")


def pytest_configure():
    # Imports make many objects and next to no garbage. Looking for some takes seconds by default.
    gc.set_threshold(50_000)
    # By default torch's idle threads spin, on the core that another test needs.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def no_default_config(tmp_path_factory):
    """The config of whoever runs the tests must not reach them."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    support.IN_PROCESS = not any(map(item.get_closest_marker, ("slow", "installed")))
    support.MAY_ROTATE = bool(item.get_closest_marker("rotation"))


@pytest.fixture(autouse=True)
def no_rotation():
    """Most tests' runs are a few fresh saves. They count as past the saves in which a rotation would show."""
    with (
        nullcontext()
        if support.MAY_ROTATE
        else patch("ckptd.policy.retention.rotation.SAVES_WITHOUT_DELETION", 0)
    ):
        yield


@pytest.fixture(autouse=True)
def clock():
    """The timers' clock in this process. It does not jump in a test that is marked `slow` or `installed`."""
    moved = Clock(jumps=support.IN_PROCESS)
    with patch.multiple("ckptd.system.clock", now=moved.now, monotonic=moved.monotonic, wait=moved.wait):
        yield moved


@pytest.fixture
def tmp_path(request):
    """In memory, and deleted after the test. A test marked `slow` or `disk` gets pytest's own."""
    needs_disk = any(map(request.node.get_closest_marker, ("slow", "disk")))
    if needs_disk or not memory():
        yield request.getfixturevalue("tmp_path")
        return
    with tempfile.TemporaryDirectory(prefix="ckptd-", dir=memory(), ignore_cleanup_errors=True) as parent:
        # A run's home may lie beside it.
        (path := Path(parent, "case")).mkdir()
        yield path


@pytest.fixture
def watch(tmp_path):
    """Starts daemons, and sees that none outlives the test or prints a traceback."""
    daemons = []

    def start(*arguments, **options):
        daemons.append(Daemon(*arguments, **options))
        return daemons[-1]

    yield start
    for daemon in daemons:
        if daemon.process.poll() is None:
            daemon.stop(signal.SIGKILL)
    for daemon in daemons:
        said = "".join(daemon.lines)
        # A worker whose daemon is killed while it starts finds no job to read, and Python says so.
        orphans = said.count("reduction.pickle.load(from_parent)") * (
            daemon.process.poll() == -signal.SIGKILL
        )
        assert said.count("Traceback") <= orphans, said


@pytest.fixture
def watch_here(tmp_path, clock):
    """Starts daemons in this process. They wait in real time, unless the test calls `clock.advance`."""
    daemons, clock.jumps = [], False

    def start(*arguments, **flags):
        daemons.append(DaemonThread(*arguments, **flags))
        return daemons[-1]

    yield start
    for daemon in daemons:
        daemon.stop()
    assert not [event for daemon in daemons for event in daemon.seen("pass failed")]


@pytest.fixture
def small_disk(tmp_path):
    """Mounts a tmpfs of a given size, such as "2m"."""
    point = tmp_path / "disk"
    point.mkdir()

    def mount(size):
        if subprocess.run(
            ["mount", "-t", "tmpfs", "-o", f"size={size}", "none", point], capture_output=True
        ).returncode:
            pytest.skip("mounting a tmpfs needs root")
        return point

    yield mount
    subprocess.run(["umount", "--lazy", point], capture_output=True)


@pytest.fixture
def rclone_mount(tmp_path):
    """Mounts the local directory `bucket`. By default the mount takes a file only from start to end."""
    if not shutil.which("rclone") or not os.access("/dev/fuse", os.W_OK):
        pytest.skip("it needs rclone and FUSE")
    bucket, point, processes = tmp_path / "bucket", tmp_path / "mount", []

    def mount(*flags):
        bucket.mkdir(), point.mkdir()
        command = ["rclone", "mount", "--config", "", "--cache-dir", tmp_path / "cache", *flags]
        processes.append(subprocess.Popen([*command, bucket, point]))
        support.wait_for(point.is_mount)
        return point

    yield mount
    for process in processes:
        process.terminate()
        process.wait(60)
