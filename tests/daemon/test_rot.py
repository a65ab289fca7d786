"""No checkpoint is trusted for ever."""

import json
import os
import shutil
import time

import pytest
import torch
from safetensors.torch import save_file

import ckptd
from ckptd.api import pin
from tests import support
from tests.inprocess import reconcile
from tests.support import backdate, home_of

LOSSES = [0.2, 0.5, 0.8, 0.7, 0.4, 0.9]
RULE = 'keep = { max_save = 1, best_by = "val_loss" }\n'


def train(run, last):
    """Its files have no checksums of their own, and were saved long ago."""
    run.mkdir(parents=True, exist_ok=True)
    (run / "log.csv").write_text(
        "step,val_loss\n" + "".join(f"{n},{x}\n" for n, x in enumerate(LOSSES[:last], 1))
    )
    for step in range(max((int(each.stem[5:]) for each in run.glob("step_*")), default=0) + 1, last + 1):
        save_file({"fc.weight": torch.arange(4096.0).reshape(64, 64) + step}, path := path_of(run, step))
        backdate(path, time.time() - 9e5 + 600 * step)
    return run


def path_of(run, step):
    return run / f"step_{step}.safetensors"


def steps_in(run):
    return sorted(int(each.stem[5:]) for each in run.glob("step_*"))


def rot(path):
    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(5000)
        file.write(b"\x01")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rot_unseen(run, step):
    """As a disk does it, with no trace in the change time."""
    before = path_of(run, step).stat().st_ctime_ns
    rot(path_of(run, step))
    facts = home_of(run) / ".ckptd/facts.json"
    facts.write_text(facts.read_text().replace(str(before), str(path_of(run, step).stat().st_ctime_ns)))


@pytest.fixture
def run(tmp_path):
    return train(tmp_path / "exp/run", 4)


@pytest.mark.parametrize("cause", ["touched", "a day old"])
def test_a_kept_checkpoint_is_read_again_before_another_goes_for_it(run, clock, cause):
    reconcile(run, RULE)
    if cause == "touched":
        rot(path_of(run, 1))
    else:
        rot_unseen(run, 1)
        clock.advance(90_000)
    assert not reconcile(run, RULE).jobs
    assert reconcile(train(run, 6), RULE).said("step_1.safetensors is damaged")
    assert (steps_in(run), ckptd.best(run)) == ([1, 5, 6], path_of(run, 5))


def test_a_check_of_today_is_not_repeated(run):
    reconcile(run, RULE)
    jobs = reconcile(train(run, 6), RULE).jobs
    assert 1 not in [each.step for job in jobs for each in job.inputs]


def test_a_sweep_reads_its_winner_again(tmp_path):
    config = f'{RULE}sweep.keep_runs = 1\ndone.marker = "done"'
    good, other = train(tmp_path / "exp/good", 1), train(tmp_path / "exp/other", 2)
    path_of(other, 1).unlink()
    (good / "done").touch()
    reconcile(good.parent, config)
    rot(path_of(good, 1))
    (other / "done").touch()
    reconcile(good.parent, config)
    assert steps_in(other) == [2]


def test_an_average_compares_what_it_reads(run):
    reconcile(run, "average.last = 4")
    rot_unseen(run, 3)
    assert reconcile(train(run, 5), "average.last = 4").said("step_3.safetensors is damaged")
    assert support.manifest_of(run / "averaged/last4.safetensors")["steps"] == [1, 2, 4, 5]


def test_an_upload_compares_what_it_reads(run, tmp_path):
    reconcile(run.parent)
    rot_unseen(run, 4)
    assert reconcile(run.parent, mirror=tmp_path / "m").said("step_4.safetensors is damaged")
    assert steps_in(tmp_path / "m/exp/run") == [1, 2, 3]


@pytest.mark.parametrize("was_removed", [False, True])
def test_known_bytes_that_are_copied_back_are_no_restart(run, tmp_path, clock, was_removed):
    shutil.copy(path_of(run, 2), tmp_path / "backup")
    reconcile(run, RULE if was_removed else "")
    shutil.copyfile(tmp_path / "backup", path_of(run, 2))
    backdate(path_of(run, 2), time.time() - 60)
    assert not reconcile(run, "").said("rewind")
    assert ckptd.latest(run) == path_of(run, 4)


@pytest.mark.parametrize("copy", ["mirror", "pin"])
def test_repair_puts_the_good_copy_in_place(run, tmp_path, copy):
    sound = path_of(run, 1).read_bytes()
    config = f'mirror.to = "{tmp_path}/m"' if copy == "mirror" else ""
    reconcile(run, config)
    if copy == "pin":
        pin.pin(path_of(run, 1))
    rot(path_of(run, 1))
    support.ckptd("verify", run, status=1)
    checked = json.loads(support.ckptd("verify", run, "--repair", "--json").stdout)["checked"]
    assert [each["path"] for each in checked if each["repaired"]] == [str(path_of(run, 1))]
    assert path_of(run, 1).read_bytes() == sound
    assert not reconcile(run, config).said("damaged")
    assert (ckptd.best(run, "val_loss"), ckptd.latest(run)) == (path_of(run, 1), path_of(run, 4))


def test_a_checkpoint_that_has_rotted_is_pinned_with_no_copy_until_it_is_repaired(run, tmp_path, clock):
    sound, config = path_of(run, 1).read_bytes(), f'mirror.to = "{tmp_path}/m"'
    reconcile(run, config)
    rot_unseen(run, 1)
    assert "is damaged" in support.ckptd("pin", path_of(run, 1), status=1).stderr
    clock.advance(3600)
    reconcile(run, config, may_fail=True)
    assert not any(run.glob(".ckptd/pinned/*"))
    support.ckptd("verify", run, "--repair")
    assert pin.pin(path_of(run, 1))[2].read_bytes() == sound


@pytest.mark.parametrize("is_in_run", [True, False])
def test_rot_in_the_copy_of_a_pin_is_found_and_repaired_from_its_checkpoint(run, is_in_run):
    sound, copy = path_of(run, 1).read_bytes(), pin.pin(path_of(run, 1))[2]
    if not is_in_run:
        path_of(run, 1).unlink()
    support.ckptd("verify", run)
    rot(copy)
    assert str(copy) in support.ckptd("verify", run, status=1).stdout
    support.ckptd("verify", run, "--repair", status=0 if is_in_run else 1)
    assert (copy.read_bytes() == sound) == is_in_run


def test_repair_with_no_good_copy_changes_nothing(run):
    reconcile(run)
    rot(path_of(run, 1))
    assert "damaged" in support.ckptd("verify", run, "--repair", status=1).stdout
    assert steps_in(run) == [1, 2, 3, 4]


def test_an_edit_of_an_old_save_is_no_restart_once_its_bytes_are_back(run):
    sound = path_of(run, 2).read_bytes()
    reconcile(run)
    for seconds, contents in ((120, sound[:-8] + bytes(8)), (60, sound)):
        path_of(run, 2).write_bytes(contents)
        backdate(path_of(run, 2), time.time() - seconds)
        reconcile(run)
    assert (ckptd.latest(run), ckptd.best(run, "val_loss")) == (path_of(run, 4), path_of(run, 1))


def test_an_edit_that_damages_an_old_save_is_no_restart_and_can_be_repaired(tmp_path):
    run = support.make_run(tmp_path / "exp/run", [1, 2, 3, 4], LOSSES[:4])
    config, sound = f'mirror.to = "{tmp_path}/m"\nmirror.keep.max_save = 9', (run / "ckpt_2.pt").read_bytes()
    reconcile(run, config)
    weights = next(iter(torch.load(run / "ckpt_2.pt")["model"].values())).numpy().tobytes()
    (run / "ckpt_2.pt").write_bytes(sound.replace(weights, weights[:-1] + b"X"))
    backdate(run / "ckpt_2.pt", time.time() - 30)
    reconcile(run, config)
    assert ckptd.latest(run) == run / "ckpt_4.pt"
    support.ckptd("verify", run, "--repair")
    assert (run / "ckpt_2.pt").read_bytes() == sound
    reconcile(run, config)
    assert ckptd.fetch(tmp_path / "m/run", tmp_path / "elsewhere").name == "ckpt_4.pt"


@pytest.mark.parametrize("root", ["ckpt2", "e4_old/e4"])
@pytest.mark.thorough
def test_a_root_that_is_named_like_a_checkpoint_is_verified_whole(tmp_path, root):
    runs = [train(tmp_path / root / name, 3) for name in "ab"]
    support.ckptd("verify", tmp_path / root)
    rot(path_of(runs[1], 2))
    assert str(path_of(runs[1], 2)) in support.ckptd("verify", tmp_path / root, status=1).stdout
    assert "is no checkpoint" in support.ckptd("pin", runs[0], status=2).stderr


def test_roots_that_are_named_like_checkpoints_are_not_removed_as_such(tmp_path):
    runs = [train(tmp_path / "exp" / name / "a", 3) for name in ("ckpt1", "ckpt2", "ckpt3")]
    backdate(tmp_path, time.time() - 9e5)
    reconcile(tmp_path / "exp", max_save=1)
    assert all(path_of(run, 3).exists() for run in runs)


def test_the_commands_that_average_and_export_compare_their_inputs_with_the_checksums(run, tmp_path):
    reconcile(run)
    rot(path_of(run, 1))
    with pytest.raises(ckptd.CkptdError, match=r"step_1\.safetensors is damaged"):
        ckptd.export(path_of(run, 1), tmp_path / "one.safetensors")
    rot(path_of(run, 2))
    out = ckptd.average(run, tmp_path / "two.safetensors", best=2, by="val_loss")
    assert support.manifest_of(out)["steps"] == [3, 4]
    assert ckptd.best(run, "val_loss") == path_of(run, 4)
