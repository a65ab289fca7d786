import pytest

from tests.trainers.live import names_in

pytestmark = pytest.mark.slow
SCRIPT = "with_mmengine"
HIDDEN = ["peft", "tensorflow", "transformers"]


def test_the_best_epochs_and_its_own_best_stay_also_across_a_resume(live):
    run = live("mae")
    run.train()
    assert names_in(run.root, "*.pth") == [
        "best_mae_epoch_1.pth",
        "epoch_1.pth",
        "epoch_4.pth",
        "epoch_6.pth",
    ]

    run.resume()
    assert names_in(run.root, "*.pth") == [
        "best_mae_epoch_7.pth",
        "epoch_1.pth",
        "epoch_7.pth",
        "epoch_8.pth",
    ]
    run.check_average([1, 7])
