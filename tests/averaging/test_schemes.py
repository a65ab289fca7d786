"""The weighting schemes, each against its definition."""

import math
import random

import pytest

from ckptd.averaging.schemes import weights_for
from ckptd.model.errors import UsageError


@pytest.mark.parametrize(
    ("scheme", "decay", "expected"),
    [
        ("uniform", None, [1 / 3] * 3),
        ("linear", None, [1 / 6, 2 / 6, 3 / 6]),
        ("ema", 0.5, [1 / 7, 2 / 7, 4 / 7]),
        ("one_minus_sqrt", None, [math.sqrt(0.5), 1 - math.sqrt(0.5), 0]),
        ([1, 0, 3], None, [0.25, 0, 0.75]),
        ([1e308] * 3, None, [1 / 3] * 3),
    ],
)
def test_three_inputs(scheme, decay, expected):
    assert weights_for(scheme, 3, decay) == pytest.approx(expected)


@pytest.mark.parametrize("k", [0, 1, 2, 9])
def test_one_minus_sqrt_is_training_with_that_decay_of_the_learning_rate(k):
    rng = random.Random(k)
    points = [rng.gauss() for _ in range(k + 1)]
    decayed = points[0] + sum((1 - math.sqrt(i / k)) * (points[i] - points[i - 1]) for i in range(1, k + 1))
    weights = weights_for("one_minus_sqrt", k + 1)
    assert sum(w * x for w, x in zip(weights, points, strict=True)) == pytest.approx(decayed)


@pytest.mark.parametrize(
    ("scheme", "words"),
    [
        ([1, 2, 3], "3 weights for 2 inputs"),
        ([1, -1], "not negative"),
        ([1, math.nan], "finite"),
        ([0, 0], "above zero"),
        ("ema", "need a decay"),
        ("cosine", "unknown weights 'cosine'"),
    ],
)
def test_bad_weights_are_explained(scheme, words):
    with pytest.raises(UsageError, match=words):
        weights_for(scheme, 2)
