import os
import signal
import subprocess

import pytest

from tests.service.configs import watch_table, write_config
from tests.support import CKPTD, make_run, once, save, steps_in


@pytest.mark.slow
def test_the_daemon_speaks_the_notify_protocol(tmp_path, watch, manager):
    make_run(tmp_path / "exp", [1, 2, 3])
    config = write_config(tmp_path, watch_table())
    daemon = watch("-c", config, env=manager.environment())
    daemon.wait_for(
        lambda: manager.status == "STATUS=Watching 1 run with 2 checkpoints" and manager.pings > 2
    )

    daemon.process.send_signal(signal.SIGHUP)
    daemon.wait_for_event("reloaded")
    config.write_text("[[watch")
    daemon.process.send_signal(signal.SIGHUP)
    daemon.wait_for_event("reload failed")
    assert daemon.stop() == 0
    daemon.wait_for(lambda: "STOPPING=1" in manager.messages)
    states = [each for each in manager.messages if not each.startswith(("STATUS=", "WATCHDOG="))]
    assert states == ["READY=1", "RELOADING=1", "READY=1", "RELOADING=1", "READY=1", "STOPPING=1"]


@pytest.mark.slow
def test_the_status_counts_only_the_runs_that_the_daemon_acts_on(tmp_path, watch, manager):
    held, _, broken = (make_run(tmp_path / "exp" / name, [1, 2]) for name in "abc")
    (broken / "ckptd.toml").write_text("[keep")
    config = write_config(tmp_path, watch_table())
    watch("-c", config, held).wait_for_event("run")
    wanted = "STATUS=Watching 1 run with 2 checkpoints; 1 left to another daemon; 1 skipped"
    watch("-c", config, env=manager.environment()).wait_for(lambda: manager.status == wanted)


def test_once_fails_if_one_of_its_roots_is_missing(tmp_path):
    run = make_run(tmp_path / "exp", [1, 2, 3])
    once("-c", write_config(tmp_path, watch_table(), watch_table("unmounted")), status=1)
    assert steps_in(run) == [2, 3]


@pytest.mark.slow
def test_a_glob_with_no_match_is_not_a_hang(tmp_path, watch, manager):
    daemon = watch("-c", write_config(tmp_path, watch_table("exp-*")), env=manager.environment())
    daemon.wait_for(lambda: manager.pings > 1)


@pytest.mark.slow
def test_a_manager_that_is_gone_stops_nothing(tmp_path, watch):
    run = make_run(tmp_path / "exp", [1, 2, 3])
    environment = {**os.environ, "NOTIFY_SOCKET": str(tmp_path / "gone"), "WATCHDOG_USEC": "1000000"}
    daemon = watch("-c", write_config(tmp_path, watch_table()), env=environment)
    daemon.wait_for(lambda: steps_in(run) == [2, 3])
    assert daemon.stop() == 0


@pytest.mark.slow
def test_journal_lines_carry_their_priority(tmp_path):
    make_run(tmp_path / "exp", [1, 2, 3])
    command = [
        CKPTD,
        "watch",
        "--once",
        "-c",
        write_config(tmp_path, watch_table()),
    ]
    with open(tmp_path / "journal", "w") as journal:
        status = os.fstat(journal.fileno())
        environment = {**os.environ, "JOURNAL_STREAM": f"{status.st_dev}:{status.st_ino}"}
        subprocess.run(command, stderr=journal, env=environment, check=True)
    lines = (tmp_path / "journal").read_text().splitlines()
    assert {line[:3] for line in lines} == {"<4>", "<6>"}
    assert any(line.startswith("<4>") and "about to remove" in line for line in lines)


@pytest.mark.slow
def test_the_ping_stops_while_the_loop_hangs(watch, manager, mount, tmp_path):
    run = make_run(mount.beneath / "run", [1, 2, 3])
    daemon = watch("-c", write_config(tmp_path, watch_table(mount.point)), env=manager.environment())
    daemon.wait_for(lambda: steps_in(run) == [2, 3] and manager.pings > 1)

    before = manager.pings
    mount.hang()
    # Many ping intervals pass before the status says so, and it shows that the main thread still runs.
    daemon.wait_for(lambda: f"no answer from {mount.point}" in manager.status)
    hung = manager.pings
    assert hung <= before + 3

    mount.resume()
    daemon.wait_for(lambda: manager.pings > hung + 1 and "no answer" not in manager.status)


@pytest.mark.slow
def test_one_hung_watch_among_several_is_named_and_the_ping_goes_on(watch, manager, mount, tmp_path):
    make_run(mount.beneath / "run", [1, 2, 3])
    healthy = make_run(tmp_path / "exp", [1, 2])
    config = write_config(tmp_path, watch_table(mount.point), watch_table())
    daemon = watch("-c", config, env=manager.environment())
    daemon.wait_for(lambda: steps_in(mount.beneath / "run") == [2, 3])

    mount.hang()
    daemon.wait_for(lambda: manager.status.endswith(f"no answer from {mount.point}"))
    before = manager.pings
    save(healthy / "ckpt_3.pt", 3)
    daemon.wait_for(lambda: manager.pings > before + 2 and steps_in(healthy) == [2, 3])
