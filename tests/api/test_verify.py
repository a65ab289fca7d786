import json
import os
import shutil

import pytest

import ckptd as api
from ckptd.api import pin
from ckptd.api.verify import reread
from tests import support
from tests.inprocess import reconcile
from tests.support import ckptd, make_run, save_directory, steps_in

KEEP_TWO = "keep.max_save = 2"


def rot(path, where):
    """Flip a low bit, and leave the size and the time. `where` is an offset, or the bytes to look for."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[where if isinstance(where, int) else data.index(where)] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def rot_weights(directory):
    rot(directory / "model.safetensors", -4)


def verify(path):
    result = reread.verify([str(path)], None, None)
    assert (result.errors, result.warnings) == ([], [])
    return result.checked


def damaged(path):
    return [os.path.basename(each.path) for each in verify(path) if each.damage]


def directories(run):
    return sorted(int(each.name.rpartition("-")[2]) for each in run.glob("checkpoint-*"))


@pytest.fixture
def run(tmp_path):
    for step in (1, 2):
        save_directory(tmp_path / "exp/run", step)
    return tmp_path / "exp/run"


def test_rot_in_a_format_without_checksums_is_found_and_then_fills_no_place(run):
    reconcile(run, KEEP_TWO)
    assert [(each.damage, each.compared) for each in verify(run.parent)] == [(None, True)] * 2
    rot_weights(run / "checkpoint-2")
    for path in (run.parent, run, run / "checkpoint-2", run / "checkpoint-2/model.safetensors"):
        assert damaged(path) == ["checkpoint-2"]
    assert damaged(run / "checkpoint-1") == []
    save_directory(run, 3)
    assert reconcile(run, KEEP_TWO).said("checkpoint-2 is damaged (its weights have changed")
    assert directories(run) == [1, 2, 3]


def test_it_keeps_a_checksum_where_no_daemon_has_and_a_repair_counts(run):
    assert [each.compared for each in verify(run)] == [False, False]
    assert sorted(os.listdir(run)) == ["checkpoint-1", "checkpoint-2"]
    rot_weights(run / "checkpoint-2")
    assert (damaged(run), api.latest(run).name) == (["checkpoint-2"], "checkpoint-1")
    rot_weights(run / "checkpoint-2")
    assert (damaged(run), api.latest(run).name) == ([], "checkpoint-2")


@pytest.mark.parametrize(
    "value", [b"\x00\x00\x40\x40" * 4, b"\x00\x00\x80\x3f" * 16], ids=["weights", "optimizer"]
)
def test_a_torch_file_is_checked_against_its_own_checksums(tmp_path, value):
    run = make_run(tmp_path / "run", [2, 3, 4])
    rot(run / "ckpt_3.pt", value)
    assert damaged(run) == ["ckpt_3.pt"]
    reconcile(run, KEEP_TWO)
    assert steps_in(run) == [2, 3, 4]


def test_a_save_that_is_cut_short_and_an_unnumbered_one_are_named(tmp_path):
    run = make_run(tmp_path / "run", [1, 2])
    os.truncate(run / "ckpt_1.pt", 500)
    support.backdate(run / "ckpt_1.pt", support.SETTLED)
    rot(support.save(run / "best.pt", 3), b"\x00\x00\x40\x40" * 4)
    assert damaged(run) == ["ckpt_1.pt", "best.pt"]
    assert damaged(run / "best.pt") == ["best.pt"]


@pytest.mark.thorough
def test_the_mirrors_hashes_cover_every_file_and_the_warning_names_the_good_copy(run, tmp_path):
    config = f'{KEEP_TWO}\nmirror.to = "{tmp_path}/mirror"'
    reconcile(run.parent, config)
    copy = tmp_path / "mirror/exp/run/checkpoint-1"
    rot(run / "checkpoint-1/config.json", 0)
    [verdict] = (each for each in verify(run) if each.damage)
    assert ("config.json" in verdict.damage, verdict.good_copy) == (True, str(copy))
    assert reconcile(run.parent, config).said(f"Its good copy is {copy}")
    assert damaged(tmp_path / "mirror") == []

    shutil.copy2(copy / "config.json", run / "checkpoint-1")
    rot_weights(copy)
    assert (damaged(run), damaged(tmp_path / "mirror"), damaged(copy)) == ([], *[["checkpoint-1"]] * 2)
    assert damaged(tmp_path) == ["checkpoint-1"]
    assert not list((tmp_path / "mirror").rglob("*.ckptd"))


def test_the_copy_of_a_pin_is_a_good_copy(run):
    copy = pin.pin(run / "checkpoint-1")[2]
    verify(run)
    rot_weights(run / "checkpoint-1")
    assert verify(run)[0].good_copy == str(copy)


@pytest.mark.slow
def test_the_command_exits_with_1_and_a_running_daemon_hears_of_it(run, watch):
    daemon = watch(run.parent, "--max-save", 2)
    daemon.wait_for_event("average")
    assert "none damaged" in ckptd("verify", run).stderr
    rot_weights(run / "checkpoint-2")
    assert ckptd("verify", run, status=1).stdout.startswith(f"damaged: {run}/checkpoint-2: its weights")
    daemon.wait_for(lambda: any("is damaged" in each["reason"] for each in daemon.seen("warning")))
    checked = json.loads(ckptd("verify", run, "--json", status=1).stdout)["checked"]
    assert [bool(each["damage"]) for each in checked] == [False, True]
    assert "does not exist" in ckptd("verify", run / "absent", status=2).stderr
    (run.parent / "empty").mkdir()
    assert "no checkpoints" in ckptd("verify", run.parent / "empty", status=1).stderr
