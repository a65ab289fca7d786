import os
import signal
import subprocess

import pytest
from hypothesis import Phase, settings

from tests.support import Daemon

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
# Shrinking a history on a real disk takes minutes: `--hypothesis-profile no-shrink` reports it as it is.
settings.register_profile("no-shrink", settings.get_profile("seeded"), phases=[Phase.generate])
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def no_default_config(tmp_path_factory):
    """The config of whoever runs the tests must not reach them."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))


@pytest.fixture
def watch():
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
        assert "Traceback" not in "".join(daemon.lines), "".join(daemon.lines)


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
