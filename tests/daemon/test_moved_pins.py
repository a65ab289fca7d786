"""A run that is moved away from its home carries its pins."""

import pytest

from tests.inprocess import reconcile
from tests.support import ckptd, make_run, steps_in


@pytest.mark.disk
@pytest.mark.parametrize(("unpinned", "left"), [("", [1, 3]), ("new/run/ckpt_1.pt", [3]), ("new", [3])])
def test_a_pin_moves_with_its_run_and_can_be_dropped_there(tmp_path, unpinned, left):
    ckptd("pin", make_run(tmp_path / "old/run", [1, 2, 3]) / "ckpt_1.pt")
    (tmp_path / "new").mkdir()
    run = (tmp_path / "old/run").rename(tmp_path / "new/run")
    if unpinned:
        done = ckptd("unpin", tmp_path / unpinned)
        assert "unpinned" in done.stdout + done.stderr
    reconcile(run, max_save=1)
    assert steps_in(run) == left
