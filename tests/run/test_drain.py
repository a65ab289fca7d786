"""`watch --drain`, and `watch --once` beside a daemon."""

import shutil
import signal

import pytest

from tests.run.loop import save
from tests.support import SETTLED, backdate, once

pytestmark = pytest.mark.slow


@pytest.fixture
def run(run):
    run.mkdir(parents=True)
    save(run / "step_1.safetensors", 1)
    backdate(run / "step_1.safetensors", SETTLED)
    return run


def test_sigterm_uploads_the_newest_save_before_one_that_is_under_way(run, mirror, watch):
    save(run / "step_1.safetensors", 1, values=1_000_000)
    flags = "--set", "mirror.bandwidth=10kB", "--set", "mirror.keep.max_save=1"
    daemon = watch(run, "--drain", "--mirror", mirror, *flags)
    daemon.wait_for(lambda: list(mirror.glob("run/.*.tmp")))
    save(run / "step_2.safetensors", 2)
    assert daemon.stop() == 0
    assert [each.name for each in mirror.glob("run/step_*")] == ["step_2.safetensors"]


def test_a_drain_that_leaves_uploads_fails(run, mirror, watch):
    daemon = watch(run, "--drain", "--mirror", mirror, "--set", "mirror.timeout=1s")
    daemon.wait_for_event("mirrored", step=1)
    shutil.rmtree(mirror)
    mirror.touch()
    save(run / "step_2.safetensors", 2)
    assert daemon.stop() == 1
    assert daemon.seen("mirror is behind")


@pytest.mark.parametrize("timeout", ["1s", "10m"])
def test_once_beside_a_daemon_waits_for_its_uploads_or_fails(run, mirror, watch, timeout):
    flags = run, "--mirror", mirror, "--average", "none", "--set", f"mirror.timeout={timeout}"
    daemon = watch(*flags)
    daemon.wait_for_event("mirrored", step=1)
    daemon.process.send_signal(signal.SIGSTOP)
    save(run / "step_2.safetensors", 2)
    if timeout == "1s":
        assert "mirror is behind" in [each["event"] for each in once(*flags, status=1)]
        return
    waiting = watch(*flags, "--once")
    waiting.wait_for_event("standing by")
    daemon.process.send_signal(signal.SIGCONT)
    assert waiting.process.wait(120) == 0
    assert (mirror / "run/step_2.safetensors").exists()
