"""A run is live, stalled or ended."""

import time

import pytest

from tests.inprocess import reconcile
from tests.sweeps.runs import transformers_run


@pytest.mark.parametrize(
    ("end", "is_done", "stalls"),
    [("none", False, True), ("trainer", False, False), ("marker", True, False), ("idle_for", True, False)],
)
def test_a_run_that_has_ended_does_not_stall_and_is_done_only_by_its_config(
    tmp_path, clock, end, is_done, stalls
):
    run = transformers_run(tmp_path / "run", [0.5, 0.4], max_steps=9, at=time.time() - 60)
    config = 'average = []\ndone.marker = "DONE"\n' + 'done.idle_for = "5m"' * (end == "idle_for")
    assert reconcile(run, config).plans[run].live
    if end == "marker":
        (run / "DONE").touch()
    elif end == "trainer":
        (run / "trainer_state.json").write_text('{"global_step": 9, "max_steps": 9, "log_history": []}')
    clock.advance(1000)
    passes = reconcile(run, config)
    assert (passes.plans[run].activity.is_done, bool(passes.seen("stalled"))) == (is_done, stalls)
