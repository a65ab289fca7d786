"""A new training under an old name has nothing of the earlier one's."""

import shutil

import pytest

import ckptd
from ckptd.api.trash import entries
from ckptd.model.errors import CkptdWarning
from tests.inprocess import reconcile
from tests.support import SETTLED, home_of, save, steps_in, weight_of


def train(run, losses, value, at):
    for step in range(1, len(losses) + 1):
        save(run / f"ckpt_{step}.pt", value + step, at=SETTLED + at + step)
    (run / "log.csv").write_text("step,val_loss\n" + "".join(f"{n},{x}\n" for n, x in enumerate(losses, 1)))
    return run


def empty(run):
    for each in run.glob("*.*"):
        if each.is_file():
            each.unlink()


@pytest.mark.parametrize("loss", [empty, shutil.rmtree])
def test_the_archive_keeps_the_trainings_apart(tmp_path, loss):
    config = f'average = []\nkeep = {{ max_save = 1, best_by = "val_loss", archive_to = "{tmp_path}/old" }}'
    reconcile(run := train(tmp_path / "exp/run", [0.1, 0.2, 0.3, 0.4], 100, -2000), config)
    loss(run)
    reconcile(train(run, [0.9, 0.5, 0.7], 200, 0), config)
    with pytest.warns(CkptdWarning, match="several runs"):
        assert weight_of(ckptd.fetch(tmp_path / "old/run", tmp_path / "new", best="val_loss")) == 201


def test_a_run_gets_back_only_what_its_own_training_lost(tmp_path):
    config = 'average = []\nkeep = { max_save = 1, best_by = "val_loss" }'
    reconcile(run := train(tmp_path / "exp/run", [0.1, 0.3, 0.3, 0.2, 0.4], 100, -2000), config)
    empty(run)
    reconcile(train(run, [0.9, 0.5, 0.7], 200, 0), config)
    assert ckptd.top(run, "val_loss")[0].gone is None
    with pytest.warns(CkptdWarning, match="earlier training"):
        list(entries.restore(run))
    assert steps_in(run) == [1, 2, 3]


def test_the_earlier_average_is_neither_the_latest_nor_the_best(tmp_path):
    config = 'average = { last = 3, min_count = 3 }\nevaluate = ["sh", "-c", "echo 0.01", "{checkpoint}"]'
    config += '\nkeep = { max_save = 9, best_by = "val_loss" }'
    reconcile(run := train(tmp_path / "exp/run", [0.3, 0.2, 0.1], 100, -2000), config)
    empty(run)
    reconcile(train(run, [0.9, 0.5], 200, 0), config)
    assert (home_of(run) / "averaged/last3.pt").exists()
    assert ckptd.top(run, "val_loss")[0].path == run / "ckpt_2.pt"
    with pytest.raises(ckptd.CkptdError, match="earlier training"):
        ckptd.latest(run, average="last3")
