import os

import numpy as np
import pytest

pytestmark = pytest.mark.slow
SCRIPT = "with_orbax"


def test_the_best_steps_stay_and_orbax_restores_its_latest_and_its_best(live, script):
    run = live("val_loss")
    run.train()
    assert sorted(os.listdir(run.root)) == ["1", "4", "6"]

    run.resume()
    assert sorted(os.listdir(run.root)) == ["1", "7", "8"]
    np.testing.assert_equal(script.call("load", run.root), run.weights[7])
