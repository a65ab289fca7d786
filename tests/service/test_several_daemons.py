import signal

import pytest

from tests.service.configs import watch_table, write_config
from tests.support import ckptd, make_run, plan, save, steps_in


@pytest.fixture
def start(tmp_path, watch):
    def daemon(max_save):
        home = tmp_path / f"keeps{max_save}"
        home.mkdir(exist_ok=True)
        return watch("-c", write_config(home, watch_table(tmp_path / "exp", max_save)))

    return daemon


@pytest.fixture
def run(tmp_path):
    return make_run(tmp_path / "exp", [1, 2, 3, 4])


@pytest.mark.slow
def test_the_standby_acts_only_once_the_first_daemon_dies(start, run):
    first = start(3)
    first.wait_for(lambda: steps_in(run) == [2, 3, 4])
    second = start(3)
    assert str(first.process.pid) in second.wait_for_event("standing by")["reason"]
    save(run / "ckpt_5.pt", 5)
    first.wait_for_event("remove", step=2)
    assert not second.seen("remove")

    first.stop(signal.SIGKILL)
    # Nothing changes on the disk, so only the standby's own timer can bring this about.
    second.wait_for(lambda: second.seen("took over"), timeout=45)
    save(run / "ckpt_6.pt", 6)
    second.wait_for(lambda: steps_in(run) == [4, 5, 6])


@pytest.mark.slow
def test_a_stricter_standby_removes_no_more_until_it_is_restarted(start, run):
    first = start(3)
    first.wait_for(lambda: steps_in(run) == [2, 3, 4])
    strict = start(1)
    strict.wait_for_event("stricter policy")
    first.stop()
    strict.wait_for_event("took over")
    save(run / "ckpt_5.pt", 5)
    strict.wait_for_event("remove", step=2)
    assert [each["action"] for each in plan(run)[0]["checkpoints"]] == ["keep"] * 3
    strict.stop()
    assert steps_in(run) == [3, 4, 5]

    start(1).wait_for(lambda: steps_in(run) == [5])


def test_plan_shows_the_acting_daemons_policy(start, run):
    daemon = start(3)
    sentence = daemon.wait_for_event("run")["policy"]
    (shown,) = plan(run)
    assert (shown["policy"], shown["policy_recorded"]) == (sentence, True)
    (own,) = plan(run, "--max-save", 1)
    assert not own["policy_recorded"]
    assert own["policy"] != sentence


@pytest.mark.slow
def test_pin_and_trash_work_beside_a_daemon(start, run):
    daemon = start(2)
    daemon.wait_for(lambda: steps_in(run) == [3, 4])
    ckptd("pin", run / "ckpt_3.pt")
    assert "ckpt_1.pt" in ckptd("trash", "list", run).stdout
    ckptd("trash", "restore", run / "ckpt_1.pt")
    for step in (5, 6):
        save(run / f"ckpt_{step}.pt", step)
    daemon.wait_for_event("remove", step=4)
    assert steps_in(run) == [1, 3, 5, 6]
    ckptd("unpin", run / "ckpt_3.pt")
    daemon.wait_for(lambda: steps_in(run) == [1, 5, 6])
    ckptd("trash", "empty", run)
    assert "ckpt_" not in ckptd("trash", "list", run).stdout
    assert not [each for each in daemon.events if each["level"] == "error"]
