"""A sample of the simulated trainings. `benchmarks/scores.py` plays all 10,000."""

import pytest

from tests.scores.simulator import simulate

# Each of these went wrong once, in a way of its own.
HARD = (
    368,
    492,
    685,
    908,
    951,
    1039,
    1234,
    1257,
    1317,
    1549,
    2866,
    2998,
    4833,
    5075,
    5439,
    5498,
    5905,
    5992,
    6436,
    8880,
    9119,
    20078,
    20082,
    30015,
    31998,
    33157,
    103753,
    106529,
)


def outcomes(directory, seeds):
    for seed in seeds:
        (directory / str(seed)).mkdir()
        yield seed, simulate(seed, directory / str(seed))


@pytest.mark.parametrize("seeds", [range(40), HARD, pytest.param(range(40, 340), marks=pytest.mark.slow)])
@pytest.mark.thorough
def test_no_score_is_wrong_and_nothing_needed_is_removed(tmp_path, seeds):
    found = dict(outcomes(tmp_path, seeds))
    assert {seed: each.faults for seed, each in found.items() if each.faults and not each.has_twin} == {}
    assert seeds is HARD or sum(each.is_fully_scored for each in found.values()) >= 0.8 * len(found)
