"""A crash before each single step that changes the disk, in removal, restore, purge and publishing."""

import itertools
import os
import shutil
import sys
import traceback

import pytest
import torch
from safetensors.torch import load_file

from ckptd.api.trash import entries
from ckptd.store import journal
from ckptd.store.averages import publishing
from ckptd.store.files.run_directory import RunDirectory
from tests.inprocess import reconcile
from tests.support import (
    SETTLED,
    beside,
    home_of,
    make_run,
    manifest_of,
    save,
    save_directory,
    steps_in,
    weight_of,
)

CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink"}
CRASHED = 77

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def crashes_at(number, action):
    """Do `action` in a child that dies abruptly just before its Nth change. False if it got through."""
    if (child := os.fork()) == 0:
        count = itertools.count()

        def hook(event, arguments):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if (event in CHANGES or writes) and next(count) == number:
                os._exit(CRASHED)

        try:
            sys.addaudithook(hook)
            action()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, CRASHED)
    return status == CRASHED


def after_each_crash(run, action):
    """Yields with the run and its home as each crash left them."""
    before = run.with_name("before")
    for each in filter(os.path.exists, (run, beside(run))):
        shutil.copytree(each, before / each.name, symlinks=True)
    for number in itertools.count():
        if not crashes_at(number, action):
            assert number > 5
            return
        yield
        for each in filter(os.path.exists, (run, beside(run))):
            shutil.rmtree(each)
        shutil.copytree(before, run.parent, symlinks=True, dirs_exist_ok=True)


def leftovers(run):
    home = home_of(run)
    return [
        *home.glob(".ckptd/staging/*"),
        *home.glob(".ckptd/trash/*.*"),
        *home.glob("*/*.tmp"),
        *home.glob("averaged/.*"),
    ]


def removals_on_record(run):
    with RunDirectory(run, home_of(run)) as directory:
        lines = journal.entries(directory)
    undone = {line.id for line in lines if line.event in ("undo", "restore")}
    return sorted(line.step for line in lines if line.event == "remove" and line.id not in undone)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def run_with_companions(run):
    make_run(run, [1, 2])
    for step in (1, 2):
        torch.save({"state": {}, "param_groups": [{"params": [0]}]}, run / f"optim_{step}.pt")
        os.utime(run / f"optim_{step}.pt", (SETTLED, SETTLED))
    return run


@pytest.mark.slow
def test_a_removal_is_either_undone_or_finished_and_on_record(run_with_companions, run):
    for _ in after_each_crash(run, lambda: reconcile(run, max_save=1)):
        assert weight_of(run / "ckpt_2.pt") == 2
        # With no rule, the next daemon only recovers.
        reconcile(run, average="none")
        in_run = [(run / name).exists() for name in ("ckpt_1.pt", "optim_1.pt")]
        assert in_run in ([True, True], [False, False])
        assert (
            removals_on_record(run)
            == [each.entry.step for each in entries.find(run)]
            == [1] * (not in_run[0])
        )
        assert leftovers(run) == []


@pytest.mark.slow
def test_a_restore_is_either_not_begun_or_finished_and_pinned(run_with_companions, run):
    reconcile(run, max_save=1)
    for _ in after_each_crash(run, lambda: list(entries.restore(run))):
        reconcile(run, max_save=1)
        if entries.find(run):
            assert not (run / "optim_1.pt").exists()
            list(entries.restore(run))
        assert (weight_of(run / "ckpt_1.pt"), (run / "optim_1.pt").exists()) == (1, True)
        assert (removals_on_record(run), leftovers(run)) == ([], [])


@pytest.mark.thorough
def test_a_purge_leaves_a_whole_entry_or_none(run_with_companions, run):
    reconcile(run, max_save=1)
    for _ in after_each_crash(run, lambda: entries.empty(run)):
        reconcile(run, max_save=1)
        restored = list(entries.restore(run))
        assert (steps_in(run), (run / "optim_1.pt").exists()) == (
            ([1, 2], True) if restored else ([2], False)
        )
        assert leftovers(run) == []


@pytest.mark.slow
def test_publishing_always_leaves_a_whole_average(run):
    reconcile(make_run(run, [1, 3]))
    save(run / "ckpt_8.pt", 8)
    for _ in after_each_crash(run, lambda: reconcile(run)):
        assert weight_of(home_of(run) / "averaged/last5.pt") in (2, 4)
        reconcile(run)
        assert (
            weight_of(home_of(run) / "averaged/last5.pt"),
            manifest_of(home_of(run) / "averaged/last5.pt")["steps"],
        ) == (
            4,
            [1, 3, 8],
        )
        assert (sorted(os.listdir(home_of(run) / "averaged")), leftovers(run)) == (
            ["last5.pt", "last5.pt.json"],
            [],
        )


@pytest.mark.parametrize("can_exchange", [True, False])
@pytest.mark.slow
def test_publishing_a_directory_always_leaves_a_whole_average(run, monkeypatch, can_exchange):
    if not can_exchange:
        # As on NFS.
        monkeypatch.setattr(publishing, "exchange", lambda *_: False)

    def weight():
        return load_file(home_of(run) / "averaged/last5/model.safetensors")["fc.weight"].mean()

    for step in (1, 3):
        save_directory(run, step)
    reconcile(run)
    save_directory(run, 8)
    for _ in after_each_crash(run, lambda: reconcile(run)):
        if not can_exchange:
            reconcile(run, average="none")
        assert weight() in (2, 4)
        reconcile(run)
        assert (weight(), leftovers(run)) == (4, [])
        assert sorted(os.listdir(home_of(run) / "averaged")) == ["last5", "last5.json"]


@pytest.mark.slow
def test_each_checkpoint_is_folded_in_exactly_once(run):
    config = 'keep.max_save = 1\naverage = [{ running = "mean" }]'
    reconcile(make_run(run, [1, 2]), config)
    save(run / "ckpt_9.pt", 9)
    save(run / "ckpt_12.pt", 12)
    for _ in after_each_crash(run, lambda: reconcile(run, config)):
        reconcile(run, config)
        assert (steps_in(run), weight_of(home_of(run) / "averaged/running.mean.pt")) == ([12], 6)
        assert len(list(home_of(run).glob(".ckptd/running/*.acc"))) == 1


@pytest.mark.slow
def test_slimming_never_leaves_a_checkpoint_missing_or_unscored(run):
    config = 'average = []\nkeep = { max_save = 2, best_by = "val_loss", optimizer_last = 1 }'
    reconcile(make_run(run, [1, 2], [0.1, 0.2]), average="none")
    for _ in after_each_crash(run, lambda: reconcile(run, config)):
        assert weight_of(run / "ckpt_1.pt") == 1
        (plan,) = reconcile(run, config).plans.values()
        assert plan.decisions[0].reasons == ("best val_loss #1",)
        assert ("optimizer" in torch.load(run / "ckpt_1.pt"), leftovers(run)) == (False, [])
