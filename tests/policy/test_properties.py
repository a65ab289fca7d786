"""What holds for any history under any policy."""

from math import nan

from hypothesis import given, settings
from hypothesis import strategies as st

from ckptd.model.health import Health
from ckptd.model.run import State
from tests.policy.histories import DIVERGED, HEALTHY, START, checkpoint, going_now, planned
from tests.support import examples

LATER = START + 5000
many = settings(max_examples=examples(150))


@st.composite
def histories(draw, labels=("G", "D")):
    saves = draw(st.sets(st.tuples(st.integers(0, 25), st.sampled_from(labels)), min_size=1, max_size=14))
    score = st.sampled_from([None, nan, 0.1, 0.2, 0.3, 0.4, 0.5])
    return [
        checkpoint(
            step,
            label,
            state=draw(st.sampled_from([State.COMPLETE] * 6 + [State.INCOMPLETE, State.CHANGING])),
            resumable=draw(st.sampled_from([True, True, True, False])),
            metrics={} if (loss := draw(score)) is None else {"loss": loss},
        )
        for step, label in sorted(saves)
    ]


counts = st.integers(1, 4)
healths = st.dictionaries(
    st.integers(0, 25), st.sampled_from([DIVERGED, Health(damage="checksum")]), max_size=8
)
extra_rules = st.fixed_dictionaries(
    {}, optional={"last": counts, "every": st.integers(1, 12), "within": counts}
)
averages = st.sampled_from([{"last": 3}, {"best": 2, "by": "loss"}, {"last": 2, "stride": 4}])


@st.composite
def policies(draw):
    keep = {"max_save": draw(counts), **draw(extra_rules), **draw(st.sampled_from([{}, {"best_by": "loss"}]))}
    return {"keep": keep, **({"average": [draw(averages)]} if draw(st.booleans()) else {})}


@many
@given(histories(), policies(), healths)
def test_the_newest_healthy_checkpoint_of_each_series_stays(history, policy, health):
    going = going_now(planned(history, health=health, now=LATER, **policy))
    for label in "GD":
        whole = [each for each in history if each.name[0] == label and each.state is State.COMPLETE]
        assert not going & {each.name for each in [each for each in whole if each.step not in health][-1:]}


@many
@given(histories(), policies(), healths)
def test_a_second_pass_removes_nothing_more(history, policy, health):
    going = going_now(planned(history, health=health, now=LATER, **policy))
    left = [each for each in history if each.name not in going]
    assert going_now(planned(left, health=health, now=LATER, **policy)) == set()


@many
@given(histories(), policies(), healths, st.randoms())
def test_listing_order_never_matters(history, policy, health, random):
    def outcome(checkpoints):
        result = planned(checkpoints, health=health, now=LATER, **policy)
        reasons = {each.checkpoint.name: (each.remove, each.reasons) for each in result.decisions}
        return reasons, [[each.name for each in average.inputs] for average in result.averages]

    assert outcome(random.sample(history, len(history))) == outcome(history)


@many
@given(histories(), policies(), healths, extra_rules)
def test_adding_a_rule_never_removes_more(history, policy, health, rules):
    wider = {**policy, "keep": rules | policy["keep"]}
    before = going_now(planned(history, health=health, now=LATER, **policy))
    assert going_now(planned(history, health=health, now=LATER, **wider)) <= before


@many
@given(histories(labels=("G",)), policies(), healths, st.sets(st.integers(0, 25)))
def test_no_healthy_checkpoint_goes_that_verification_would_have_kept(history, policy, health, unread):
    early = going_now(planned(history, health=health | dict.fromkeys(unread), now=LATER, **policy))
    healthy = {each.name for each in history if health.get(each.step, HEALTHY) is HEALTHY}
    assert early & healthy <= going_now(planned(history, health=health, now=LATER, **policy))
