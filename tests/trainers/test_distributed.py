import pytest

import ckptd
from tests.trainers.live import names_in

pytestmark = pytest.mark.slow
SCRIPT = "with_dcp"


def test_the_best_saves_of_two_ranks_stay_also_across_a_resume(live):
    run = live("val_loss")
    run.train()
    assert names_in(run.root) == ["log.jsonl", "step_1", "step_4", "step_6"]
    assert names_in(run.root / "step_6") == ["__0_0.distcp", "__1_0.distcp"]
    run.check_average([1, 4])

    run.resume(resume=ckptd.latest(run.root))
    assert names_in(run.root, "step_*") == ["step_1", "step_7", "step_8"]
    run.check_average([1, 7])


def test_the_daemon_lives_with_a_script_that_removes_its_own_saves(live):
    run = live("val_loss", "hold = false")
    run.train(keep=2)
    assert names_in(run.root, "step_*") == ["step_5", "step_6"]
    run.check_average([5, 6])

    run.resume(keep=2, resume=ckptd.latest(run.root))
    assert names_in(run.root, "step_*") == ["step_7", "step_8"]
