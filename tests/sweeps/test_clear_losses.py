"""A sweep takes only what clearly lost."""

import shutil

import pytest

import ckptd
from tests.inprocess import reconcile
from tests.support import make_run
from tests.sweeps.runs import ended, left, sweep


def staying(root):
    return [name for name, steps in left(root).items() if steps]


def test_a_copy_of_the_best_takes_no_second_place(tmp_path):
    for name, best in {"a": 0.125, "b": 0.25, "c": 0.5}.items():
        ended(tmp_path / "exp" / name, best)
    shutil.copytree(tmp_path / "exp/a", tmp_path / "exp/a_release")
    log = tmp_path / "exp/a_release/log.csv"
    log.write_text(log.read_text().replace("0.125", "0.12501"))
    reconcile(tmp_path / "exp", sweep(2))
    assert staying(tmp_path / "exp") == ["a", "a_release", "b"]


@pytest.mark.parametrize(
    ("metric", "scores", "stay"),
    [
        ("val_loss", [0.0001, 0.5, 0.6], "ab"),
        ("val_loss", [0.5, 0.6, 90], "a"),
        ("val_acc", [91, 0.95, 0.9], "ab"),
        ("val_acc", [0.9, 0.5, 0.01], "a"),
        ("val_wer", [0.12, 0.13, 11], "abc"),
    ],
)
@pytest.mark.thorough
def test_a_score_in_other_units_or_too_good_to_be_true_pushes_no_run_out(tmp_path, metric, scores, stay):
    for name, score in zip("abc", scores, strict=True):
        run = make_run(tmp_path / "exp" / name, [1])
        (run / "log.csv").write_text(f"step,{metric}\n1,{score}\n")
        (run / "DONE").touch()
    reconcile(tmp_path / "exp", sweep().replace("val_loss", metric))
    assert staying(tmp_path / "exp") == list(stay)


def test_a_swept_run_is_no_new_one_and_a_fetched_one_has_not_ended(tmp_path):
    ended(tmp_path / "exp/a", 0.125), ended(run := tmp_path / "exp/b", 0.5)
    reconcile(tmp_path / "exp", config := sweep() + f'mirror.to = "{tmp_path}/m"')
    with pytest.raises(ckptd.CkptdError, match="a sweep took"):
        ckptd.latest(run, missing_ok=True)
    fetched = ckptd.fetch(tmp_path / "m/exp/b", run)
    reconcile(tmp_path / "exp", config)
    assert fetched.exists()
