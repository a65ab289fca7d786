"""Full disks, budgets, archives and slimming."""

import contextlib
import errno
import os
import shutil

import pytest
import torch

import ckptd
from ckptd.api.trash import entries
from ckptd.jobs import protocol
from ckptd.model.jobs import Combine
from tests.inprocess import configured, reconcile
from tests.support import (
    SETTLED,
    backdate,
    home_of,
    make_run,
    once,
    save,
    save_directory,
    steps_in,
    weight_of,
)

# A checkpoint of about 300 kB, a third of it weights.
SIZE = 6250
ONE = 303_000


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def fill(disk, leave=0):
    with open(disk / "filler", "ab", buffering=0) as filler, contextlib.suppress(OSError):
        filler.write(bytes(max(0, shutil.disk_usage(disk).free - leave)))
        while not leave:
            filler.write(b"x")


def in_trash(run):
    return [each.entry.step for each in entries.find(run)]


def on(disk, text=""):
    """The config cannot lie on a disk that is full."""
    (disk / "run").mkdir(exist_ok=True)
    link = disk.with_name("link")
    if not link.exists():
        link.symlink_to(disk / "run")
    return link, text


def test_an_average_waits_for_room_for_itself_and_two_more_saves(small_disk):
    disk = small_disk("3m")
    run = make_run(disk / "run", [1, 3], size=SIZE)
    fill(disk, leave=2 * ONE + 50_000)
    assert reconcile(run).said("more room")
    [average] = ckptd.plan(run).runs[0].averages
    assert (average.state, average.output.exists()) == ("waiting", False)
    assert 40_000 < average.missing_bytes < 110_000
    (disk / "filler").unlink()
    reconcile(run)
    assert weight_of(average.output) == 2


def test_trash_goes_early_oldest_first_first_pass_last_and_only_as_much_as_is_needed(small_disk):
    disk = small_disk("4m")
    run = make_run(disk / "run", [1, 2], size=SIZE)
    reconcile(run, max_save=1)
    for step in (3, 4, 5):
        save(run / f"ckpt_{step}.pt", step, size=SIZE)
        reconcile(run, max_save=1)
    assert in_trash(run) == [1, 2, 3, 4]
    fill(disk, leave=ONE // 2)
    reconcile(run, max_save=1)
    assert in_trash(run) == [1, 4]


def test_a_disk_that_fills_during_an_average_loses_nothing_and_a_later_try_succeeds(small_disk):
    disk = small_disk("4m")
    run = make_run(disk / "run", [1, 3], size=SIZE)
    reconcile(run)
    save(run / "ckpt_8.pt", 8, size=SIZE)
    passes = reconcile(
        run, before_job=lambda job: isinstance(job, Combine) and fill(disk, leave=20_000), may_fail=True
    )
    assert passes.said("No space left")
    assert (steps_in(run), weight_of(home_of(run) / "averaged/last5.pt")) == ([1, 3, 8], 2)
    assert os.listdir(home_of(run) / ".ckptd/staging") == []
    (disk / "filler").unlink()
    reconcile(run)
    assert weight_of(home_of(run) / "averaged/last5.pt") == 4


@pytest.mark.parametrize("seen_before", [False, True])
def test_space_is_freed_with_no_byte_left_for_the_journal(small_disk, seen_before):
    disk = small_disk("3m")
    run = make_run(disk / "run", [1, 2, 3, 4], size=SIZE)
    if seen_before:
        reconcile(run, average="none")
    fill(disk)
    reconcile(run, max_save=1)
    assert steps_in(run) == [4]
    assert shutil.disk_usage(disk).free >= 2 * ONE - 50_000
    assert (home_of(run) / ".ckptd/journal.jsonl").read_text().count('"event": "remove"') == 3


def test_a_full_quota_empties_the_trash_like_a_full_disk(run, monkeypatch):
    reconcile(make_run(run, [1, 2, 3]), max_save=2)
    save(run / "ckpt_4.pt", 4)

    def over_quota(*_):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    # This kernel may have no quotas, and one that is enforced at fsync needs a network file system.
    monkeypatch.setattr(protocol, "finalise", over_quota)
    assert reconcile(run, max_save=2, may_fail=True).said("quota")
    assert (in_trash(run), weight_of(home_of(run) / "averaged/last2.pt")) == ([], 2.5)


def test_min_free_empties_the_trash_and_then_warns(small_disk):
    disk = small_disk("4m")
    run = make_run(disk / "run", [1, 2, 3], size=SIZE)
    assert reconcile(*on(disk, 'min_free = "90%"'), max_save=2).said("min_free")
    assert (steps_in(run), in_trash(run)) == ([2, 3], [])


def test_a_watchs_budget_evicts_across_runs_in_the_order_that_the_plan_shows(tmp_path):
    root = tmp_path / "exp"
    make_run(root / "a", [1, 2, 3, 4], [0.1, 0.2, 0.3, 0.9], size=SIZE)
    make_run(root / "b", [1, 2, 3], [0.2, 0.1, 0.9], size=SIZE)
    rules = 'average = []\nevict = true\nkeep = { max_save = 3, best_by = "val_loss" }\n'
    report = ckptd.plan(config=configured(root, f'{rules}budget = "1GB"'))
    order = {
        each.evict_order: each.path for run in report.runs for each in run.checkpoints if each.evict_order
    }
    assert order[1] == root / "a/ckpt_3.pt"
    assert not reconcile(root, f"{rules}budget = {5 * ONE + 10_000}").said(" is not met")
    assert [path.exists() for _, path in sorted(order.items())] == [False, False, True]
    assert in_trash(root) == []
    assert reconcile(root, f'{rules}budget = "1kB"').said(" is not met: what is left is the best")
    assert (steps_in(root / "a"), steps_in(root / "b")) == ([1, 4], [2, 3])


def test_each_match_of_a_glob_has_its_own_budget(tmp_path):
    for user, count in (("ann", 2), ("bo", 4)):
        make_run(tmp_path / user / "exp", range(1, count + 1), size=SIZE)
    config = tmp_path / "config.toml"
    config.write_text(f'[[watch]]\npath = "*/exp"\nbudget = {3 * ONE + 10_000}\nevict = true\naverage = []\n')
    actions = [[each.action for each in run.checkpoints] for run in ckptd.plan(config=config).runs]
    assert actions == [["keep"] * 2, ["remove", "keep", "keep", "keep"]]


def test_an_archive_is_verified_before_the_source_goes_and_replaces_nothing(run, tmp_path):
    config = 'keep = { max_save = 1, archive_to = "cold" }'
    original = (make_run(run, [1, 2]) / "ckpt_1.pt").read_bytes()
    save(tmp_path / "cold/run/ckpt_1.pt", 99)
    [removal] = reconcile(run, config).seen("remove")
    assert steps_in(run) == [2]
    assert (tmp_path / removal["archived_to"]).read_bytes() == original
    assert weight_of(tmp_path / "cold/run/ckpt_1.pt") == 99


def test_a_checkpoint_stays_while_its_archive_cannot_be_written(run, tmp_path):
    (tmp_path / "cold").write_text("a file")
    assert reconcile(
        make_run(run, [1, 2]), 'keep = { max_save = 1, archive_to = "cold" }', may_fail=True
    ).failed
    assert steps_in(run) == [1, 2]


def test_older_checkpoints_are_slimmed_keep_their_scores_and_can_be_restored(run):
    config = 'keep = { max_save = 3, best_by = "val_loss", optimizer_last = 1 }'
    original = (make_run(run, [1, 2, 3], [0.1, 0.2, 0.3], size=SIZE) / "ckpt_1.pt").read_bytes()
    reconcile(run, config)
    assert ["optimizer" in torch.load(run / f"ckpt_{step}.pt") for step in (1, 2, 3)] == [False, False, True]
    assert (weight_of(run / "ckpt_1.pt"), (run / "ckpt_1.pt").stat().st_size < len(original) * 0.35) == (
        1,
        True,
    )
    (run / "log.csv").unlink()
    assert not any(isinstance(job, Combine) for job in reconcile(run, config).jobs)
    assert ckptd.best(run).name == "ckpt_1.pt"
    list(entries.restore(run / "ckpt_1.pt"))
    reconcile(run, config)
    assert ((run / "ckpt_1.pt").read_bytes(), ckptd.best(run).name) == (original, "ckpt_1.pt")


def test_a_directory_checkpoint_loses_only_its_optimizers_files(run):
    for step in (1, 2):
        save_directory(run, step)
        torch.save({"state": {}, "param_groups": [{"params": [0]}]}, run / f"checkpoint-{step}/optimizer.pt")
        backdate(run / f"checkpoint-{step}", SETTLED + step)
    before = set(run.glob("checkpoint-*/*"))
    reconcile(run, "keep.optimizer_last = 1")
    assert before - set(run.glob("checkpoint-*/*")) == {run / "checkpoint-1/optimizer.pt"}
    assert ckptd.plan(run).runs[0].warnings == []
    list(entries.restore(run))
    assert set(run.glob("checkpoint-*/*")) == before


def idle_run(run, steps, days=90):
    for step in steps:
        save(run / f"ckpt_{step}.pt", step, size=SIZE, at=SETTLED - days * 86400 + step)
    return run


@pytest.mark.parametrize("one_watch", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_averages_of_idle_runs_leave_the_room_that_a_live_run_needs(small_disk, one_watch):
    disk = small_disk("16m")
    idle = [idle_run(disk / f"exp/idle{number}", [1, 2]) for number in range(10)]
    live = make_run(disk / "exp/live", [1], size=4 * SIZE)
    fill(disk, leave=8 * ONE + 400_000)
    once(*([disk / "exp"] if one_watch else [*idle, live]))
    assert 0 < len(list(disk.glob("exp/*/averaged/*.pt"))) < 10
    for step in (2, 3):
        save(live / f"ckpt_{step}.pt", step, size=4 * SIZE)


def test_a_default_average_empties_no_trash_and_one_that_was_asked_for_does(small_disk):
    disk = small_disk("4m")
    run = make_run(disk / "run", [1, 2, 3], size=SIZE)
    reconcile(run, max_save=2, average="none")
    fill(disk, leave=2 * ONE + 50_000)
    reconcile(run, max_save=2)
    assert (in_trash(run), list(disk.glob("*/averaged/*.pt"))) == ([1], [])
    reconcile(run, max_save=2, average="last:2")
    assert (in_trash(run), weight_of(ckptd.latest(run, average="last2"))) == ([], 2.5)


def test_nothing_is_purged_for_a_run_that_has_long_stopped_saving(small_disk):
    disk = small_disk("2m")
    run = idle_run(disk / "run", [1, 2, 3, 4, 5])
    fill(disk, leave=ONE + 90_000)
    assert reconcile(run, max_save=2, average="last:2").said("undoes it for 1 day")
    assert in_trash(run) == [1, 2, 3]


def test_a_first_pass_promises_no_undo_that_it_takes_away_and_logs_each_purge_once(small_disk):
    disk = small_disk("3m")
    run = make_run(disk / "run", [1, 2, 3, 4, 5], size=SIZE)
    fill(disk, leave=ONE // 2)
    planned = ckptd.plan(run, max_save=1).runs[0].checkpoints
    assert [each.trash_for for each in planned] == [0, 0, 86400, 86400, None]
    passes = reconcile(run, max_save=1)
    assert passes.said("2 of them will be deleted for good") and not passes.said("undoes it")
    assert [os.path.basename(each["checkpoint"]) for each in passes.seen("purge")] == [
        "ckpt_1.pt",
        "ckpt_2.pt",
    ]
    assert in_trash(run) == [3, 4]
