"""A mirror as a release wrote it opens whole. The archive is written once, and never again.

`mirror-1.tar.gz` has the copies of the files 1 to 3, which hold their step as every weight, with the losses
0.3, 0.1 and 0.2. It has their `last2` too, and a pointer `latest.txt`. `run` is a fetch of the 3rd.
That mirror has no marker, and `mirror-marker-1.json` is one.

`mirror-1-unnumbered.tar.gz` has two versions of `last.ckpt`, of the steps 3 and 4, and two Transformers
checkpoints. The trainer's state names the first as its best, so a resume needs it.
"""

import shutil
from pathlib import Path

import pytest

import ckptd
from ckptd.model.errors import NewerStateError
from ckptd.remote.catalogue import verify
from ckptd.remote.marker import MARKER, MarkedDirectory
from tests.contract.test_stored_formats import unpack
from tests.inprocess import reconcile
from tests.mirror.support import copies, mirrored, steps, train
from tests.support import backdate, weight_of


def test_a_mirror_in_format_1_is_verified_fetched_and_taken_over(tmp_path):
    run, to = unpack("mirror-1", tmp_path), tmp_path / "mirror"
    assert [each.damage for each in verify(str(to))] == [[]] * 5
    assert weight_of(ckptd.fetch(to / "run", tmp_path / "best", best="val_loss")) == 2
    assert (tmp_path / "best/latest.txt").read_text() == "ckpt_2.pt"
    assert weight_of(ckptd.fetch(to / "run", tmp_path / "best", average="last2")) == 2.5
    train(run, {4: 0.4})
    (run / "latest.txt").write_text("ckpt_4.pt")
    backdate(run / "log.csv", (run / "ckpt_4.pt").stat().st_mtime)
    reconcile(run, mirrored(to, 'max_save = 1, best_by = "val_loss"'))
    assert steps(to) == [2, 4]
    assert (to / MARKER).exists()


def test_versions_and_needs_in_format_1_are_fetched(tmp_path):
    run, to = unpack("mirror-1-unnumbered", tmp_path), tmp_path / "mirror"
    assert [each.step for each in copies(to) if each.unnumbered] == [3, 4]
    assert weight_of(ckptd.fetch(to / "run", run)) == 4
    assert (run / "checkpoint-1/model.safetensors").exists()


def test_a_marker_in_format_1_opens_and_a_later_one_is_refused(tmp_path):
    shutil.copy(Path(__file__).with_name("mirror-marker-1.json"), tmp_path / MARKER)
    assert MarkedDirectory(tmp_path / "run", tmp_path, []).entries() == {}
    (tmp_path / MARKER).write_text('{"version": 1000}')
    with pytest.raises(NewerStateError):
        MarkedDirectory(tmp_path / "run", tmp_path, [])
