"""Ordinary places work with no flag: mount points, moved runs, and file systems that lack something."""

import errno
import fcntl
import os
import shutil
import subprocess
import time
from types import SimpleNamespace

import pytest
import torch

import ckptd
from ckptd.api import pin
from ckptd.system import files
from tests import support
from tests.inprocess import reconcile
from tests.support import backdate, beside, make_run, save, save_directory, steps_in


def transformers_run(run):
    for step in (1, 2, 3):
        save_directory(run, step)
    return run


def names_in(run):
    return sorted(os.listdir(run))


def test_a_mount_point_of_transformers_gets_one_hidden_entry(small_disk):
    run = transformers_run(small_disk("2m"))
    reconcile(run, max_save=2)
    assert names_in(run) == [".ckptd", "checkpoint-2", "checkpoint-3"]
    assert ckptd.latest(run, average="last2").is_relative_to(run / ".ckptd")
    support.ckptd("trash", "restore", run)
    assert (run / "checkpoint-1").exists()


def test_one_that_is_pushed_to_the_hub_gets_none(small_disk):
    run = transformers_run(small_disk("2m"))
    for each in run.iterdir():
        torch.save(SimpleNamespace(push_to_hub=True), each / "training_args.bin")
        backdate(each, support.SETTLED)
    reconcile(run)
    assert len(names_in(run)) == 3


def test_any_other_mount_point_is_mirrored_and_only_removal_waits(small_disk, tmp_path):
    run = make_run(small_disk("2m"), [1, 2, 3, 4])
    pin.pin(run / "ckpt_1.pt")
    passes = reconcile(run, max_save=2, mirror=tmp_path / "m", may_fail=True)
    assert passes.failed and passes.said("--home inside")
    assert (len(names_in(run)), steps_in(tmp_path / "m/disk")) == (4, [1, 2, 3, 4])

    passes = reconcile(run, max_save=2, mirror=tmp_path / "m", home="inside")
    assert (steps_in(run), passes.seen("mirrored"), passes.seen("average")) == ([1, 3, 4], [], [])
    assert ckptd.latest(run, average="last2") == run / "averaged/last2.pt"


def test_a_mount_that_cannot_rename_is_told_of_once_and_left_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_renames", {})
    for name in "ab":
        make_run(tmp_path / "bucket" / name, [1, 2, 3], [0.3, 0.2, 0.1])
    (mount := tmp_path / "mount").mkdir()
    if (
        not shutil.which("bindfs")
        or subprocess.run(["bindfs", "--rename-deny", tmp_path / "bucket", mount]).returncode
    ):
        pytest.skip("needs bindfs")
    try:
        before = sorted(mount.rglob("*"))
        passes = reconcile(mount, "settle_for = 0", max_save=1, may_fail=True)
        assert passes.failed and sorted(mount.rglob("*")) == before
        assert sum("cannot rename" in each.get("reason", "") for each in passes.events) == 1
    finally:
        subprocess.run(["umount", "--lazy", mount])


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, 524])
def test_a_file_system_that_refuses_flock_works(tmp_path, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    reconcile(run := make_run(tmp_path / "run", [1, 2, 3]), max_save=1)
    assert steps_in(run) == [3]


def test_the_home_of_a_numbered_run_is_hidden_unless_it_has_one_already(tmp_path):
    runs = [transformers_run(tmp_path / name) for name in ("run_1", "run_2")]
    reconcile(tmp_path, max_save=2)
    assert names_in(tmp_path) == [".run_1.ckptd", ".run_2.ckptd", "run_1", "run_2"]
    beside(runs[0]).rename(tmp_path / "run_1.ckptd")
    reconcile(tmp_path, max_save=1)
    assert names_in(tmp_path) == [".run_2.ckptd", "run_1", "run_1.ckptd", "run_2"]
    assert [each.path for each in ckptd.plan(tmp_path).runs] == runs


@pytest.mark.parametrize("to", ["exp/renamed", "elsewhere/run"])
def test_a_pin_holds_when_its_run_moves_before_a_daemon_has_seen_it(tmp_path, to):
    run = transformers_run(tmp_path / "exp/run")
    pin.pin(run / "checkpoint-1")
    pin.pin(run / "checkpoint-2")
    pin.unpin(run / "checkpoint-2")
    os.renames(run, moved := tmp_path / to)
    reconcile(moved.parent, max_save=1)
    assert names_in(moved) == ["checkpoint-1", "checkpoint-3"]


def test_a_ckptd_toml_above_the_named_directory_is_obeyed(tmp_path):
    run = make_run(tmp_path / "exp/a", [1, 2, 3, 4], [0.9, 0.1, 0.8, 0.7])
    (tmp_path / "exp/ckptd.toml").write_text('[keep]\nbest_by = "val_loss"\nevery = 3\n')
    assert ckptd.best(run) == run / "ckpt_2.pt"
    reconcile(run, max_save=1)
    assert steps_in(run) == [2, 3, 4]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("foreign", ["exp", "exp/ckptd.toml"])
def test_another_users_ckptd_toml_above_it_removes_nothing(tmp_path, foreign):
    run = make_run(tmp_path / "exp/a", [1, 2, 3])
    (tmp_path / "exp/ckptd.toml").write_text("[keep]\nmax_save = 1\n")
    os.chown(tmp_path / foreign, 1234, 1234)
    reconcile(run)
    assert steps_in(run) == [1, 2, 3]


def test_averages_that_nobody_asked_for_take_a_tenth_of_the_free_space(small_disk):
    disk = small_disk("16m")
    for number in range(6):
        for step in (1, 2):
            save(disk / f"exp/{number}a/ckpt_{step}.pt", step, size=15_000, at=time.time() - 9e5 + step)
    free = shutil.disk_usage(disk).free
    assert reconcile(disk / "exp").said("a tenth of the free space")
    taken = sum(each.stat().st_size for each in disk.glob("exp/*/averaged/*.pt"))
    assert 0.07 * free < taken <= 0.1 * free
    reconcile(disk / "exp", average="last:5")
    assert len(list(disk.glob("exp/*/averaged/*.pt"))) == 6


def test_a_run_that_has_passed_through_tar_keeps_its_averages(tmp_path):
    reconcile(transformers_run(tmp_path / "exp/run"))
    subprocess.run("mkdir copy && tar -c exp | tar -x -C copy", shell=True, cwd=tmp_path, check=True)
    passes = reconcile(tmp_path / "copy/exp")
    assert not passes.seen("set aside") and not passes.seen("average")


@pytest.mark.thorough
def test_a_plan_needs_little_address_space(tmp_path):
    reconcile(run := make_run(tmp_path / "run", [1, 2, 3]), max_save=2)
    command = ["sh", "-c", 'ulimit -v 1000000; exec "$@"', "sh", support.CKPTD, "plan", run]
    assert (
        "Would remove nothing" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    )
