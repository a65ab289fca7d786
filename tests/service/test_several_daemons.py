import json
import os
import signal
import time

import pytest

from ckptd.store.files import claim
from ckptd.store.files.directory import Directory
from tests.service.configs import LIGHT, watch_table, write_config
from tests.support import ckptd, make_run, once, plan, save, steps_in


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


@pytest.mark.parametrize("flags", [(), ("--once",)])
@pytest.mark.slow
def test_a_daemon_whose_runs_are_all_held_under_another_policy_exits_2(tmp_path, start, flags):
    run = make_run(tmp_path / "exp/a/run", [1, 2, 3])
    first = start(2)
    first.wait_for(lambda: steps_in(run) == [2, 3])
    said = ckptd("watch", *flags, run.parent, "--max-save", 10, status=2, timeout=120).stderr.splitlines()[-1]
    assert f"process {first.process.pid} " in said
    assert "Keep the 2 newest" in said
    assert f"for both in {run.parent}/ckptd.toml" in said


@pytest.mark.slow
def test_following_the_advice_gives_both_daemons_one_policy(tmp_path, watch):
    run = make_run(tmp_path / "exp/a/run", [1, 2, 3, 4])
    (run.parent / "ckptd.toml").write_text(f"keep.max_save = 3\n{LIGHT}")
    watch("-c", write_config(tmp_path, watch_table())).wait_for(lambda: steps_in(run) == [2, 3, 4])
    assert [each for each in once(run.parent) if each["event"] == "standing by"]


@pytest.mark.slow
def test_a_conflict_over_some_runs_is_an_error_and_the_takeover_can_be_undone_for_a_day(
    tmp_path, start, watch
):
    held, free = (make_run(tmp_path / "exp" / name, [1, 2, 3, 4]) for name in "ab")
    first = watch("-c", write_config(tmp_path, watch_table(held, 3, f"keep.every = 100\n{LIGHT}")))
    first.wait_for_event("run")
    second = start(2)
    event = second.wait_for_event("held under another policy", run=str(held), level="error")
    second.wait_for(lambda: steps_in(free) == [3, 4])
    shown = json.loads(ckptd("status", "--json", tmp_path / "exp", status=1).stdout)["runs"]
    assert [each["errors"] for each in shown] == [[event["reason"]], []]

    first.stop()
    second.wait_for(lambda: steps_in(held) == [3, 4])
    assert "for 1 day" in second.wait_for_event("about to remove", run=str(held))["reason"]
    assert "error" not in ckptd("status", tmp_path / "exp").stdout


@pytest.mark.parametrize("remedy", ["archive", "do without"])
@pytest.mark.slow
def test_a_takeover_removes_nothing_that_the_recorded_policy_would_have_archived(tmp_path, run, remedy):
    archiving = f'keep.archive_to = "archive"\n{LIGHT}'
    once("-c", write_config(tmp_path, watch_table(max_save=4, more=archiving)))
    (tmp_path / "other").mkdir()
    other = write_config(tmp_path / "other", watch_table(run))
    assert {each["action"] for each in plan("-c", other)[0]["checkpoints"]} == {"keep"}
    # A restart must not forget it.
    for _ in range(2):
        (warning,) = [each["reason"] for each in once("-c", other) if "archive_to" in each.get("reason", "")]
        assert steps_in(run) == [1, 2, 3, 4]
    if remedy == "archive":
        write_config(other.parent, watch_table(run, more=archiving))
    else:
        os.unlink(warning.split()[-1])
    once("-c", other)
    assert steps_in(run) == [3, 4]
    assert len(list(tmp_path.glob("other/archive/**/ckpt_*.pt"))) == 2 * (remedy == "archive")


@pytest.mark.slow
def test_one_of_two_daemons_acts_where_their_locks_do_not_meet(watch, mount, tmp_path):
    """An flock on the mount is not seen beneath it, as one on GPFS is not seen from another node."""
    run = make_run(mount.beneath / "exp", [1, 2, 3])
    (mount.beneath / "ckptd.toml").write_text(f"keep.max_save = 2\n{LIGHT}")
    first = watch(mount.point)
    first.wait_for(lambda: steps_in(run) == [2, 3])
    second = watch(mount.beneath)
    second.wait_for_event("standing by")
    save(run / "ckpt_4.pt", 4)
    first.wait_for_event("remove", step=2)
    assert json.loads(ckptd("status", "--json", run).stdout)["runs"][0]["watched"]
    assert not second.seen("remove")
    first.stop(signal.SIGKILL)
    save(run / "ckpt_5.pt", 5)
    second.wait_for_event("remove", step=3)


def test_the_claim_of_a_lost_host_expires_and_its_holder_finds_out(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "lock_scope", lambda _: "node")
    lost, standby = claim.Claim(), claim.Claim()
    with Directory.open(tmp_path) as directory:
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(claim, "process_id", lambda: "elsewhere-1")
            assert lost.take(directory, True)
        assert not standby.take(directory, True)
        with monkeypatch.context() as clock_ahead:
            clock_ahead.setattr(time, "time", lambda: 2.0**40)
            assert not standby.take(directory, True)
        monkeypatch.setitem(claim.RENEW_EVERY, "node", 0)
        monkeypatch.setattr(claim, "_TRUSTED_FOR", 0)
        assert standby.take(directory, True)
        assert (lost.held(directory), standby.held(directory)) == (False, True)


@pytest.mark.thorough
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
