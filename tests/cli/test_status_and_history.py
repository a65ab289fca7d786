import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from ckptd.api.history import history
from ckptd.model.stored import JournalEntry
from ckptd.store import journal
from ckptd.store.files.run_directory import RunDirectory
from tests.support import CKPTD, ckptd, home_of, make_run, once, steps_in

QUICK = 'verify = "structure"\naverage = []\n[keep]\nmax_save = 1\n'


def pruned(path, more=""):
    run = make_run(path, [1, 2, 3, 4], [0.4, 0.3, 0.2, 0.25])
    (run / "ckptd.toml").write_text(QUICK + more)
    once(run)
    return run


@pytest.mark.thorough
def test_status_says_whether_a_daemon_is_watching(watch):
    run = make_run("exp/a", [1, 2, 3], [0.3, 0.1, 0.2])
    (run / "ckptd.toml").write_text(QUICK + 'best_by = "val_loss"')

    def status():
        return json.loads(ckptd("status", "exp", "--json").stdout)["runs"][0]

    before = status()
    assert (before["watched"], before["daemon"], before["to_remove"]) == (False, None, 1)
    assert (before["newest"]["step"], before["best"]["step"], before["best"]["score"]) == (3, 2, 0.1)
    assert not (home_of(run) / ".ckptd").exists()

    daemon = watch("exp")
    daemon.wait_for_event("remove")
    during = status()
    assert (during["watched"], during["daemon"]["pid"], during["in_trash"]) == (True, daemon.process.pid, 1)
    assert f"watching (pid {daemon.process.pid} on " in ckptd("status", "exp").stdout

    daemon.stop()
    after = ckptd("status", "exp").stdout
    assert "No daemon is watching" in after
    assert "ckpt_2.pt, val_loss 0.1" in after


def test_many_runs_get_a_line_each_unless_verbose():
    for name in "abcde":
        make_run(f"exp/{name}", [7])
    assert re.findall(r"^(\w) +no +7 ", ckptd("status", "exp").stdout, re.MULTILINE) == list("abcde")
    assert ckptd("-v", "status", "exp").stdout.count("ckpt_7.pt, step 7") == 5


def test_history_tells_the_fate_of_each_removal():
    pruned("run")
    ckptd("trash", "restore", "run/ckpt_1.pt")
    ckptd("trash", "empty", "run/ckpt_2.pt")
    removals = json.loads(ckptd("history", "run", "--json").stdout)["removals"]
    assert [(each["step"], each["state"], each["restorable"]) for each in removals] == [
        (1, "restored", False),
        (2, "deleted", False),
        (3, "trash", True),
    ]
    output = ckptd("history", "run").stdout
    assert re.search(
        r"ckpt_2\.pt +older than the newest.* deleted for good \(the trash was emptied\)", output
    )
    assert "Restore one: ckptd trash restore run/ckpt_3.pt" in output
    assert "other than ckptd" not in output
    assert [each.step for each in history("run/ckpt_2.pt").removals] == [2]

    assert re.findall(r"^run/\S+", ckptd("trash", "list", "run").stdout, re.MULTILINE) == ["run/ckpt_3.pt"]
    assert json.loads(ckptd("trash", "list", "run", "--json").stdout)["removals"] == removals[2:]


def test_history_trusts_the_trash_and_drops_what_was_undone():
    run = pruned("run").absolute()
    with RunDirectory(run, home_of(run)) as directory:
        for event in ("remove", "undo"):
            journal.append(directory, JournalEntry(time=1, event=event, name="ckpt_4.pt", id="x"))
    shutil.rmtree(min((home_of(run) / ".ckptd/trash").iterdir()))
    assert [each.state for each in history(run).removals] == ["missing", "trash", "trash"]
    (home_of(run) / ".ckptd/journal.jsonl").unlink()
    assert [each.step for each in history(run).removals] == [2, 3]


def test_history_says_where_a_checkpoint_was_archived():
    make_run("run", [1, 2])
    Path("config.toml").write_text(
        '[[watch]]\npath = "run"\naverage = []\nverify = "structure"\n'
        'keep = { max_save = 1, archive_to = "cold", trash_for = "0s" }'
    )
    once("-c", "config.toml")
    assert os.path.exists(re.search(r"archived at (\S+)", ckptd("history", "run").stdout)[1])


def test_history_names_removals_that_were_not_ckptds():
    run = make_run("run", [1, 2])
    (run / "ckptd.toml").write_text('verify = "structure"\naverage = []')
    once(run)
    (run / "ckpt_1.pt").unlink()
    once(run)
    output = ckptd("history", "run").stdout
    assert "ckptd has removed nothing" in output
    assert "something other than ckptd" in output
    assert "no record" in ckptd("history", "run/ckpt_9.pt", status=2).stderr


@pytest.mark.thorough
def test_the_printed_command_restores_a_checkpoint_with_any_name(odd_name):
    run = pruned(odd_name)
    output = ckptd("history", ".").stdout
    assert "\x1b" not in output
    line = re.search("Restore one: ckptd (.*)", output)[1]
    subprocess.run(["bash", "-c", f'"$0" {line}', CKPTD], check=True, capture_output=True)
    assert steps_in(run) == [3, 4]


def test_unpin_takes_the_root_that_restore_took():
    runs = [make_run(f"exp/{name}", [1, 2]) for name in "ab"]
    ckptd("watch", "--once", "exp", "--max-save", "1")
    advice = ckptd("trash", "restore", "exp").stderr
    assert "`ckptd unpin --restored exp`" in advice
    assert ckptd("unpin", "exp/a").stdout.count("unpinned") == 1
    ckptd("watch", "--once", "exp", "--max-save", "1")
    assert [(run / "ckpt_1.pt").exists() for run in runs] == [False, True]
    assert ckptd("unpin", "exp").stdout.count("unpinned") == 1
    assert ckptd("unpin", "exp").stdout.startswith("has no pins")
