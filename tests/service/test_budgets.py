"""A watch's budget is the administrator's, whatever a user's `ckptd.toml` says."""

import pytest

from tests.inprocess import configured, reconcile
from tests.service.configs import LIGHT
from tests.support import ckptd, make_run, plan, steps_in

LOSSES = [0.9, 0.1, 0.8, 0.7, 0.6]


@pytest.fixture
def run(tmp_path):
    return make_run(tmp_path / "exp/alice", [1, 2, 3, 4, 5], LOSSES)


def evicting(run, saves):
    size = (run / "ckpt_5.pt").stat().st_size
    return f"budget = {saves * size + 100}\nevict = true\n{LIGHT}"


def test_with_no_rule_the_policy_says_that_it_evicts_and_the_best_stays(run):
    config = evicting(run, 2)
    checked = ckptd("check", "-c", configured(run.parent, config)).stdout
    passes = reconcile(run.parent, config)
    assert steps_in(run) == [2, 5]
    for sentence in (checked, passes.seen("watching")[0]["policy"], plan(run)[0]["policy"]):
        assert "evict down to a budget of" in sentence
        assert "emove nothing" not in sentence


@pytest.mark.parametrize(
    "text",
    [
        "evict = false",
        'exclude = ["*"]',
        'settle_for = "10 years"',
        'keep.best_by = "nothing:min"',
        'keep.last = 100\nkeep.trash_for = "10 years"',
        "average = [{ last = 100 }]",
    ],
)
@pytest.mark.parametrize("where", ["", ".."])
@pytest.mark.thorough
def test_a_ckptd_toml_cannot_take_its_runs_out_of_the_budget(run, text, where):
    (run / where / "ckptd.toml").write_text(text)
    reconcile(run.parent, evicting(run, 2))
    assert steps_in(run) == [2, 5]


def test_what_a_user_excludes_is_still_spared_by_the_rules(run):
    other = make_run(run.with_name("bob"), [1, 2, 3])
    (run / "ckptd.toml").write_text('exclude = ["*"]')
    (other / "ckptd.toml").write_text('exclude = ["ckpt_1.pt"]')
    passes = reconcile(
        run.parent, 'budget = "1GB"\nevict = true\nkeep.max_save = 1\naverage = [{ last = 2 }]'
    )
    assert (steps_in(run), steps_in(other)) == ([1, 2, 3, 4, 5], [1, 2, 3])
    assert [each["run"] for each in passes.seen("average")] == [str(other)]


def test_a_broken_ckptd_toml_suspends_only_its_own_runs_which_still_count(run):
    other = make_run(run.with_name("bob"), [1, 2, 3])
    (run / "ckptd.toml").write_text("keep.max_sav = 1")
    reconcile(run.parent, evicting(run, 7))
    assert (steps_in(run), steps_in(other)) == ([1, 2, 3, 4, 5], [2, 3])


def test_adding_a_budget_is_a_stricter_policy(run):
    for _ in range(2):
        reconcile(run.parent, f"evict = true\n{LIGHT}")
    assert reconcile(run.parent, evicting(run, 2)).seen("about to remove")
