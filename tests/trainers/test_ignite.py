import pytest

import ckptd
from tests.trainers.live import names_in

pytestmark = [pytest.mark.slow, pytest.mark.rotation]
SCRIPT = "with_ignite"
HIDDEN = ["tensorflow"]


def test_saves_by_iteration_get_the_scores_of_their_epochs_also_across_a_resume(live):
    run = live("validation/val_loss", "rotates = false")
    run.train()
    assert names_in(run.root, "*.pt") == ["checkpoint_20.pt", "checkpoint_30.pt", "checkpoint_5.pt"]

    run.resume(resume=ckptd.latest(run.root))
    assert names_in(run.root, "*.pt") == ["checkpoint_35.pt", "checkpoint_40.pt", "checkpoint_5.pt"]
    run.check_average([5, 35])


def test_it_keeps_its_own_rotation_on(live):
    run = live("validation/val_loss")
    run.check_rotation(lambda: {"resume": ckptd.latest(run.root)}, limit=5)
