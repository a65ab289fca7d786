import pytest

pytestmark = [pytest.mark.slow, pytest.mark.rotation]
SCRIPT = "with_rotation"
HIDDEN = ["tensorflow"]


@pytest.mark.parametrize("trainer", ["loop", "torchtnt"])
def test_a_trainer_keeps_its_own_rotation_on(live, trainer):
    live("val_loss").check_rotation(trainer=trainer, limit=5)
