"""Planted links, edited records, odd names, and a disk that changes between the plan and the act."""

import errno
import json
import os
import shutil
import stat
import subprocess

import pytest

from ckptd.api import pin
from ckptd.api.trash import entries
from ckptd.daemon.run.controller import RunController
from ckptd.model.errors import UsageError
from ckptd.model.jobs import Combine
from tests.inprocess import reconcile
from tests.support import beside, ckptd, home_of, make_run, save, save_directory, steps_in, weight_of


@pytest.fixture
def run(tmp_path):
    return make_run(tmp_path / "run", [1, 2, 3])


@pytest.fixture(params=["inside", "beside"])
def home(request, run):
    if request.param == "inside":
        (run / "notes.txt").touch()
        return run
    beside(run).mkdir()
    return beside(run)


@pytest.fixture
def outside(tmp_path):
    """A directory that must be exactly as it was when the test ends."""
    directory = tmp_path / "outside"
    save(directory / "ckpt_1.pt", 1000)
    (directory / "victim").write_text("precious")

    def snapshot():
        return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}

    before = snapshot()
    yield directory
    assert snapshot() == before


@pytest.mark.parametrize("name", ["averaged", ".ckptd", ".ckptd/trash", ".ckptd/staging", ".ckptd/running"])
def test_a_symlink_for_one_of_ckptds_directories_is_refused_by_name(run, home, outside, name):
    (home / name).parent.mkdir(exist_ok=True)
    (home / name).symlink_to(outside)
    assert reconcile(run, max_save=2, may_fail=True).said(f"{name} is a symlink")
    assert steps_in(run)[-2:] == [2, 3]


@pytest.mark.parametrize("plant", [os.symlink, os.link])
@pytest.mark.parametrize(
    "name",
    [
        ".ckptd/journal.jsonl",
        ".ckptd/lock",
        ".ckptd/cache.json",
        "averaged/last2.pt",
        "averaged/last2.pt.json",
    ],
)
@pytest.mark.thorough
def test_nothing_is_written_through_a_link_for_one_of_ckptds_files(run, home, outside, name, plant):
    (home / name).parent.mkdir()
    plant(outside / "victim", home / name)
    reconcile(run, max_save=2, may_fail=True)
    assert steps_in(run)[-2:] == [2, 3]


def test_a_symlink_for_the_home_is_refused_by_name(run, outside):
    (outside.with_name("decoy") / ".ckptd").mkdir(parents=True)
    beside(run).symlink_to(outside.with_name("decoy"))
    assert reconcile(run, max_save=2, may_fail=True).said("--home inside")
    assert (steps_in(run), os.listdir(outside.with_name("decoy") / ".ckptd")) == ([1, 2, 3], [])


def test_links_among_the_checkpoints_are_neither_averaged_nor_followed(run, outside):
    (run / "ckpt_4.pt").symlink_to(outside / "ckpt_1.pt")
    (run / "elsewhere").symlink_to(outside)
    (run / "loop").symlink_to("loop")
    os.mkfifo(run / "ckpt_5.pt")
    os.mkfifo(run / "log.csv")
    reconcile(run, max_save=2)
    assert (steps_in(run), weight_of(home_of(run) / "averaged/last2.pt")) == ([2, 3, 4, 5], 2.5)


def test_an_input_swapped_for_a_link_after_the_plan_is_not_averaged(run, outside):
    def swap(job):
        if isinstance(job, Combine) and not (run / "ckpt_1.pt").is_symlink():
            (run / "ckpt_1.pt").unlink()
            (run / "ckpt_1.pt").symlink_to(outside / "ckpt_1.pt")

    reconcile(run, before_job=swap)
    assert weight_of(home_of(run) / "averaged/last5.pt") == 2.5


@pytest.mark.parametrize(
    "member", ["../outside/victim", "../outside/new", "{outside}/new", ".ckptd/pins.json", "exit/new"]
)
def test_an_edited_trash_record_cannot_name_a_path_outside(run, outside, member):
    reconcile(run, max_save=2)
    [record] = home_of(run).glob(".ckptd/trash/*/entry.json")
    member = member.format(outside=outside)
    (run / "exit").symlink_to(outside)
    planted = record.parent / "files" / member.lstrip("/")
    planted.parent.mkdir(parents=True, exist_ok=True)
    planted.write_text("planted")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"members": [member]}))
    list(entries.restore(run))
    entries.empty(run)
    assert "planted" not in "".join(path.read_text() for path in home_of(run).glob(".ckptd/pins.json"))


@pytest.mark.parametrize(
    ("modes", "expected"), [((0o644, 0o644), 0o644), ((0o664, 0o640), 0o640), ((0o600, 0o666), 0o600)]
)
def test_an_average_is_as_readable_as_its_least_readable_input(run, modes, expected):
    for step, mode in zip((2, 3), modes, strict=True):
        (run / f"ckpt_{step}.pt").chmod(mode)
    reconcile(run, max_save=2)
    assert stat.S_IMODE((home_of(run) / "averaged/last2.pt").stat().st_mode) == expected


def test_an_average_of_private_directories_is_private(tmp_path):
    run = tmp_path / "private"
    for step in (1, 2):
        save_directory(run, step)
        (run / f"checkpoint-{step}/model.safetensors").chmod(0o644)
        (run / f"checkpoint-{step}").chmod(0o700)
    reconcile(run)
    assert stat.S_IMODE((home_of(run) / "averaged/last5").stat().st_mode) == 0o700


def test_odd_names_are_kept_removed_restored_and_logged_as_text(tmp_path):
    name = os.fsdecode(b"a\nb\x1b[2J\xff[red]")
    run = tmp_path / name
    run.mkdir()
    for step in (1, 2, 3):
        save(tmp_path / "plain.pt", step).rename(run / f"{name} step_{step}.pt")
    log = ckptd("watch", "--once", tmp_path, "--max-save", 2).stderr
    assert "\x1b" not in log
    assert all(line[:2] == "20" for line in log.splitlines())
    assert weight_of(home_of(run) / "averaged/last2.pt") == 2.5
    assert [problem for _, problem in entries.restore(run / f"{name} step_1.pt")] == [""]
    reconcile(run, max_save=2)
    assert len(list(run.glob("*.pt"))) == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda run: pin.pin(run / "ckpt_2.pt"), "pinned"),
        (lambda run: save(run / "ckpt_2.pt", 2, fresh=True), "it has changed"),
        (lambda run: (run / "ckpt_3.pt").unlink(), "stays in its place"),
    ],
)
def test_a_last_look_stops_a_removal_that_is_no_longer_right(run, monkeypatch, change, cause):
    (run / "ckpt_1.pt").unlink()
    act = RunController.act

    # No real race can be timed to fall between the plan and the act.
    def act_late(controller, *arguments):
        monkeypatch.undo()
        change(run)
        return act(controller, *arguments)

    monkeypatch.setattr(RunController, "act", act_late)
    passes = reconcile(run, 'verify = "structure"', max_save=1)
    assert passes.said(cause)
    assert (run / "ckpt_2.pt").exists()


def test_a_trainer_that_is_resuming_from_a_file_reads_all_of_it(run):
    expected = (run / "ckpt_1.pt").read_bytes()
    with open(run / "ckpt_1.pt", "rb", buffering=0) as file:
        start = file.read(100)
        reconcile(run, 'keep = { max_save = 1, trash_for = "0s" }')
        assert (steps_in(run), start + file.read()) == ([3], expected)


def test_a_directory_that_a_trainer_is_reading_waits(tmp_path):
    run = tmp_path / "directories"
    for step in (1, 2):
        save_directory(run, step)
    with open(run / "checkpoint-1/config.json") as file:
        reader = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[file.fileno()])
    try:
        assert reconcile(run, max_save=1).said("another process is reading it")
        assert (run / "checkpoint-1").exists()
    finally:
        reader.communicate()
    reconcile(run, max_save=1)
    assert not (run / "checkpoint-1").exists()


def test_remains_that_cannot_be_deleted_yet_are_tried_again_and_never_count(run, monkeypatch):
    def busy(*_, **__):
        raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY))

    config = 'average = []\nkeep = { max_save = 1, trash_for = "0s" }'
    # Only NFS leaves such entries behind.
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", busy)
        assert reconcile(run, config).said("tried again")
    assert (steps_in(run), entries.find(run)) == ([3], [])
    reconcile(run, config)
    assert os.listdir(home_of(run) / ".ckptd/trash") == []


def test_a_glob_does_not_follow_a_planted_link(tmp_path, run, outside):
    (tmp_path / "homes").mkdir()
    (tmp_path / "homes/eve").symlink_to(outside)
    (tmp_path / "config.toml").write_text('[[watch]]\npath = "homes/*"\nkeep.max_save = 1\n')
    assert "no directory" in ckptd("watch", "--once", "-c", tmp_path / "config.toml", status=2).stderr


def test_only_a_checkpoint_can_be_pinned(outside):
    with pytest.raises(UsageError, match="no checkpoint that ckptd would remove"):
        pin.pin(outside / "victim")
