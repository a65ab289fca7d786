import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.service.configs import LIGHT, watch_table, write_config
from tests.support import CKPTD, beside, ckptd, home_of, make_run, manifest_of, once, plan, save, steps_in

pytestmark = pytest.mark.slow

ALICE, BOB, LAB = 61001, 61002, 61000


@pytest.fixture
def tree(tmp_path):
    if os.geteuid() or subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("acting as two users needs root and a mount namespace")
    tmp_path.chmod(0o755)
    return tmp_path


def as_user(uid, tree):
    script = Path(__file__).with_name("as_user.py")
    return ["unshare", "--mount", sys.executable, "-P", script, str(uid), str(LAB), tree]


def call(uid, tree, *command, status=0):
    done = subprocess.run([*as_user(uid, tree), *command], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def give(run, uid, mode):
    for path in (run, *run.glob("ckpt_*")):
        os.chown(path, uid, LAB)
        path.chmod(mode if path.is_dir() else mode & 0o666)
    return run


def run_of(uid, tree, mode=0o770):
    run = make_run(tree / "exp" / f"user{uid}", [1, 2, 3])
    run.parent.chmod(0o1777)
    return give(run, uid, mode)


def made_in(run):
    return [path for path in (*run.rglob("*"), *beside(run).rglob("*")) if not path.name.startswith("ckpt_")]


def test_each_users_daemon_skips_the_others_runs(tree, watch):
    runs = {uid: run_of(uid, tree) for uid in (ALICE, BOB)}
    config = write_config(tree, watch_table())
    alice = watch("-c", config, prefix=as_user(ALICE, tree))
    reason = alice.wait_for_event("skipped", run=str(runs[BOB]))["reason"]
    assert "other_users = true" in reason
    alice.wait_for(lambda: steps_in(runs[ALICE]) == [2, 3])
    assert (steps_in(runs[BOB]), made_in(runs[BOB])) == ([1, 2, 3], [])

    bob = watch("-c", config, prefix=as_user(BOB, tree))
    bob.wait_for(lambda: steps_in(runs[BOB]) == [2, 3] and bob.seen("skipped", run=str(runs[ALICE])))
    for uid, run in runs.items():
        assert {(path.lstat().st_uid, path.lstat().st_gid) for path in made_in(run)} == {(uid, LAB)}


def test_one_config_serves_each_user_their_own_directory(tree):
    runs = {uid: run_of(uid, tree) for uid in (ALICE, BOB)}
    config = write_config(tree, watch_table("exp/$USER"))
    said = call(BOB, tree, CKPTD, "watch", "--once", "-c", config).stderr
    assert (steps_in(runs[ALICE]), steps_in(runs[BOB])) == ([1, 2, 3], [2, 3])
    assert str(ALICE) not in said


def test_a_private_run_stops_nobody_else(tree):
    private, own = run_of(ALICE, tree, 0o700), run_of(BOB, tree)
    said = call(BOB, tree, CKPTD, "watch", "--once", "-c", write_config(tree, watch_table())).stderr
    assert "Permission denied" in said
    assert (steps_in(private), steps_in(own)) == ([1, 2, 3], [2, 3])


@pytest.mark.parametrize("mode", [0o770, 0o2770], ids=oct)
def test_what_a_colleagues_daemon_makes_stays_usable_by_the_owner(tree, mode):
    run = run_of(ALICE, tree, mode)
    config = write_config(tree, watch_table(more="other_users = true"))
    call(BOB, tree, CKPTD, "watch", "--once", "-c", config)
    assert steps_in(run) == [2, 3]
    assert home_of(run) / "averaged/last2.pt" in made_in(run)
    for path in made_in(run):
        status = path.lstat()
        expected = mode if path.is_dir() else 0o660
        assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (BOB, LAB, expected), path

    call(ALICE, tree, CKPTD, "trash", "restore", run / "ckpt_1.pt")
    save(run / "ckpt_4.pt", 4)
    give(run, ALICE, mode)
    call(ALICE, tree, CKPTD, "watch", "--once", "-c", config)
    assert steps_in(run) == [1, 3, 4]
    assert manifest_of(home_of(run) / "averaged/last2.pt")["steps"] == [3, 4]
    call(ALICE, tree, "rm", "-r", home_of(run) / ".ckptd", home_of(run) / "averaged")


def test_root_with_the_system_units_capabilities_leaves_files_as_the_owners(tree, watch):
    run = run_of(ALICE, tree, 0o2750)
    assert [
        each for each in once("-c", write_config(tree, watch_table()), status=1) if each["event"] == "skipped"
    ]
    assert made_in(run) == []

    unit = (Path(__file__).parents[2] / "systemd/ckptd.service").read_text()
    names = unit.partition("\nCapabilityBoundingSet=")[2].partition("\n")[0].lower().split()
    bounded = [
        "setpriv",
        "--no-new-privs",
        "--bounding-set=-all," + ",".join(f"+{each[4:]}" for each in names),
    ]
    daemon = watch("-c", write_config(tree, watch_table(more="other_users = true")), prefix=bounded)
    daemon.wait_for(lambda: steps_in(run) == [2, 3] and daemon.seen("average"))
    assert daemon.stop() == 0
    for path in made_in(run):
        status = path.lstat()
        expected = 0o2750 if path.is_dir() else 0o640
        assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (ALICE, LAB, expected), path


def test_a_run_that_may_only_be_read_is_left_alone_with_a_reason(tree):
    run = run_of(ALICE, tree, 0o750)
    config = write_config(tree, watch_table(more=f"other_users = true\n{LIGHT}"))
    assert "is not writable" in call(BOB, tree, CKPTD, "watch", "--once", "-c", config, status=1).stderr
    assert (steps_in(run), made_in(run)) == ([1, 2, 3], [])


def test_a_root_that_cannot_be_read_is_a_failure_and_gets_no_advice_about_names(tree):
    run = run_of(ALICE, tree, 0o700)
    for command in ("status", "plan"):
        said = call(BOB, tree, CKPTD, command, run, status=1).stdout
        assert "Permission denied" in said
        assert "pattern" not in said
    call(BOB, tree, CKPTD, "watch", "--once", run, status=1)


def test_status_totals_the_disk_by_owner_and_against_each_budget(tree):
    runs = [run_of(ALICE, tree), run_of(BOB, tree), give(make_run(tree / "exp/more", [1, 2]), BOB, 0o770)]
    (runs[0] / "ckptd.toml").write_text('keep.budget = "1MB"')
    config = write_config(tree, watch_table(max_save=3, more=f'budget = "1GB"\nother_users = true\n{LIGHT}'))
    assert "other users' runs" in ckptd("check", "-c", config).stdout
    once("-c", config)
    counted = json.loads(ckptd("du", "--json", tree / "exp").stdout)["runs"]
    sizes = [next(each["total_bytes"] for each in counted if each["path"] == str(run)) for run in runs]
    assert sizes[2] > sum(each.stat().st_size for each in runs[2].glob("*.pt"))
    # Without the config, the budget is the one that the daemon recorded.
    for source in (["-c", config], [tree / "exp"]):
        shown = json.loads(ckptd("status", "--json", *source).stdout)
        assert [(each["uid"], each["runs"], each["used_bytes"]) for each in shown["owners"]] == [
            (BOB, 2, sum(sizes[1:])),
            (ALICE, 1, sizes[0]),
        ]
        assert [(each["path"], each["budget_bytes"], each["used_bytes"]) for each in shown["budgets"]] == [
            (str(tree / "exp"), 10**9, sum(sizes)),
            (str(runs[0]), 10**6, sizes[0]),
        ]
    assert f"user {BOB}" in ckptd("status", "-c", config).stdout


def test_a_run_whose_group_a_user_namespace_does_not_map_is_pruned_and_averaged(tree):
    run = make_run(tree / "exp", [1, 2, 3])
    os.chown(run, -1, LAB)
    container = ["unshare", "--user", "--map-root-user"]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("user namespaces are switched off")
    subprocess.run(
        [*container, CKPTD, "watch", "--once", run, "--max-save", "2", "--set", "rotates=false"], check=True
    )
    assert steps_in(run) == [2, 3]
    assert manifest_of(plan(run)[0]["averages"][0]["output"])["steps"] == [2, 3]
