import pytest

import ckptd
from tests.trainers.live import names_in

pytestmark = pytest.mark.slow
SCRIPT = "with_stable_baselines"
HIDDEN = ["tensorflow"]


def test_the_best_agents_stay_also_when_a_resume_begins_the_log_anew(live):
    run = live("eval/val_loss")
    run.train()
    assert names_in(run.root, "*.zip") == [f"rl_model_{step}_steps.zip" for step in (16, 64, 96)]

    run.resume(resume=ckptd.latest(run.root))
    assert names_in(run.root, "*.zip") == [f"rl_model_{step}_steps.zip" for step in (112, 128, 16)]
    run.check_average([16, 112])
