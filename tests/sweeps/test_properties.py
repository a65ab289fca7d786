"""What holds for the verdicts on any sweep."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptd.model.metric import Metric
from ckptd.model.run import File
from ckptd.model.sweep import BestModels, Model, Standing
from ckptd.policy.sweep.verdicts import Training, verdicts
from tests.support import examples

LOSS = Metric("loss", maximize=False)
rarely = st.sampled_from([False] * 7 + [True])
# Few values, so that runs often tie.
scores = st.sampled_from([*range(6), None])


@st.composite
def trainings(draw):
    found = []
    for number in range(draw(st.integers(0, 8))):
        parts = {}
        for part in range(1 + draw(rarely)):
            path, own, evaluated = f"/{number}/{part}", draw(scores), draw(st.none() | scores)
            best = BestModels(
                by_trainer=None if own is None else Model("own", 1, own),
                by_evaluate=None if evaluated is None else Model("evaluated", 1, evaluated),
                command=("other",) if draw(rarely) else ("usual",),
                needs_evaluate=draw(rarely)
                or (evaluated is not None and (own is None or draw(st.booleans()))),
            )
            parts[Path(path)] = Standing(
                metric=LOSS,
                keep_runs=0,
                ended_at=None if draw(rarely) else 1.0,
                doubt="doubt" * draw(rarely),
                best=best,
                files={each.path: (File(f"{path}/{each.path}", 0, 0, 0),) for each in best.models},
                unverified=frozenset({"own", "evaluated"} if draw(rarely) else ()),
                was_swept=draw(rarely),
            )
        found.append(Training(str(number), parts))
    return found


def takes_part(training):
    parts = list(training.parts.values())
    return parts[-1].ended_at is not None and not any(each.doubt for each in parts)


def out(found):
    return {path for path, verdict in found.items() if verdict.is_out}


@settings(max_examples=examples(300))
@given(trainings(), st.integers(1, 3))
@pytest.mark.thorough
def test_a_run_goes_only_for_enough_strictly_better_ones_that_have_ended_and_stay(sweep, keep_runs):
    found = verdicts(sweep, LOSS, keep_runs)
    owners = {path: each for each in sweep for path in each.parts}
    for path in out(found):
        training, files = owners[path], [Path(each.path) for each in found[path].relies_on]
        assert takes_part(training) and set(training.parts) <= out(found)
        assert training.scored or any(each.was_swept for each in training.parts.values())
        assert len({owners[each.parent] for each in files}) == keep_runs
        for file in files:
            better = owners[file.parent].parts[file.parent]
            assert takes_part(owners[file.parent]) and file.parent not in out(found)
            assert found[path].waits_for or not better.unverified
            for own in training.scored:
                if file.name == "own":
                    assert better.best.by_trainer.score < own.by_trainer.score and not own.needs_evaluate
                else:
                    assert better.best.by_evaluate.score < own.by_evaluate.score
                    assert better.best.command == own.command


@settings(max_examples=examples(150))
@given(trainings(), st.integers(1, 3), st.randoms())
def test_neither_the_order_nor_a_run_that_takes_no_part_changes_a_verdict(sweep, keep_runs, random):
    others = list(filter(takes_part, sweep))
    random.shuffle(others)
    assert verdicts(others, LOSS, keep_runs).items() <= verdicts(sweep, LOSS, keep_runs).items()
