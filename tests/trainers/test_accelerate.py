import os

import pytest

pytestmark = pytest.mark.slow
SCRIPT = "with_accelerate"


def test_it_saves_rotates_is_killed_and_resumes_under_default_settings(live):
    run = live(None, None)
    run.train_until_killed(5)
    run.check_average([1, 2, 3, 4, 5])
    run.resume()
    assert sorted(os.listdir(run.root / "checkpoints")) == [f"checkpoint_{number}" for number in range(3, 8)]
    run.check_average([3, 4, 5, 6, 7])
