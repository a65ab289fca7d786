"""A mirror directory that is unmounted, emptied, or on a mount that only caches writes."""

import shutil
import subprocess

import pytest

from ckptd.remote.marker import MARKER, MarkedDirectory
from ckptd.remote.protocol import NotDurableError
from tests.inprocess import reconcile
from tests.mirror.support import mirrored, steps, train
from tests.support import steps_in

NEWEST = 'keep = { max_save = 1, trash_for = "0s" }'


@pytest.fixture
def mirror(run, tmp_path):
    """On a disk that is mounted at `nas`. It has a copy of step 1."""
    reconcile(train(run, {1: 0.1}), mirrored(tmp_path / "nas/lab", local=NEWEST))
    return tmp_path / "nas/lab"


def unmount(point):
    disk = point.rename(point.with_name("unmounted"))
    point.mkdir()
    return disk


def refusal(root, config):
    passes = reconcile(root, config, may_fail=True)
    assert passes.failed
    return next(each["reason"] for each in passes.seen("mirror is behind"))


@pytest.mark.parametrize("has_marker", [True, False])
@pytest.mark.thorough
def test_an_unmounted_mirror_gets_nothing_and_lets_nothing_go_until_it_is_back(run, mirror, has_marker):
    if not has_marker:
        facts = run / ".ckptd/facts.json"
        facts.write_text(facts.read_text().replace('"marked_root"', '"unknown"'))
        (mirror / MARKER).unlink()
    disk, config = unmount(mirror.parent), mirrored(mirror, local=NEWEST)
    for step in (2, 3):
        assert "taken for unmounted" in refusal(train(run, {step: 0.1}), config)
    assert (steps_in(run), list(mirror.parent.iterdir())) == ([1, 2, 3], [])
    disk.rename(mirror.parent)
    reconcile(run, config)
    assert (steps_in(run), steps(mirror), (mirror / MARKER).exists()) == ([3], [1, 2, 3], True)


def test_the_command_in_the_message_starts_afresh(run, mirror):
    shutil.rmtree(mirror)
    subprocess.run(refusal(run, mirrored(mirror)).split("`")[1], shell=True, check=True)
    reconcile(run, mirrored(mirror))
    assert steps(mirror) == [1]


def test_copies_that_are_lost_beside_the_marker_are_made_again(run, mirror):
    shutil.rmtree(mirror / "run")
    reconcile(run, mirrored(mirror))
    assert steps(mirror) == [1]


def test_a_new_run_learns_from_its_neighbours_that_the_mirror_is_unmounted(tmp_path):
    root, config = tmp_path / "exp", mirrored(tmp_path / "nas/lab", local=NEWEST)
    train(root / "b", {1: 0.1})
    reconcile(root, config)
    unmount(tmp_path / "nas")
    train(root / "a", {1: 0.1, 2: 0.1})
    assert "taken for unmounted" in refusal(root, config)
    assert (steps_in(root / "a"), list((tmp_path / "nas").iterdir())) == ([1, 2], [])


def test_a_mirror_that_is_unmounted_during_a_job_gets_no_more(mirror):
    store = MarkedDirectory(mirror / "run", mirror, [])
    unmount(mirror.parent)
    with pytest.raises(NotDurableError):
        store.put("a", iter([b"a"]), 1, ())
    assert list(mirror.parent.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["writes", "full"])
def test_a_mount_that_caches_writes_is_no_mirror_and_no_archive(run, tmp_path, rclone_mount, mode):
    mount = rclone_mount("--vfs-cache-mode", mode)
    said = refusal(train(run, {1: 0.1, 2: 0.1}), mirrored(mount / "lab", local=NEWEST))
    assert "only caches writes" in said and f"such as {tmp_path}/bucket/lab," in said
    archiving = f'average = []\nkeep = {{ max_save = 1, archive_to = "{mount}/old" }}'
    assert "only caches writes" in str(reconcile(run, archiving, may_fail=True).events)
    assert (steps_in(run), list(mount.iterdir())) == ([1, 2], [])


@pytest.mark.slow
def test_a_mount_that_writes_through_is_a_mirror(run, tmp_path, rclone_mount):
    reconcile(
        train(run, {1: 0.1, 2: 0.1}), mirrored(rclone_mount() / "lab", local=NEWEST, mirror='timeout = "30s"')
    )
    assert [each.name for each in (tmp_path / "bucket").iterdir()] == ["lab"]
    assert (steps_in(run), steps(tmp_path / "bucket/lab")) == ([2], [1, 2])
