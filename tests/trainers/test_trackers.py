import pytest

import ckptd
from tests.trainers.live import names_in

pytestmark = pytest.mark.slow
SCRIPT = "with_trackers"


@pytest.mark.parametrize("tracker", ["W&B", "MLflow's files", "MLflow's database"])
def test_the_best_saves_by_the_trackers_scores_stay_also_across_a_resume(live, tracker):
    run = live("val_loss")
    run.train(tracker=tracker)
    assert names_in(run.root / "checkpoints") == ["step_1.pt", "step_4.pt", "step_6.pt"]

    run.resume(tracker=tracker, resume=ckptd.latest(run.root))
    assert names_in(run.root / "checkpoints") == ["step_1.pt", "step_7.pt", "step_8.pt"]
    run.check_average([1, 7])
