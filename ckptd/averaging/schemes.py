"""How much each input of an average weighs."""

import math
from collections.abc import Sequence
from decimal import Context, Decimal
from itertools import accumulate, pairwise
from operator import mul

from ckptd.model.errors import UsageError
from ckptd.model.text import counted


def weights_for(scheme: str | Sequence[float], count: int, decay: float | None = None) -> list[float]:
    """The weights of `count` inputs, oldest first, summing to 1."""
    if count < 1:
        raise UsageError("an average needs at least one input")
    weights = _named(scheme, count, decay) if isinstance(scheme, str) else list(scheme)
    if len(weights) != count:
        raise UsageError(
            f"{counted(len(weights), 'weight')} for {counted(count, 'input')}: give one each, oldest first"
        )
    if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise UsageError("weights must be finite and not negative, and one must be above zero")
    largest = max(weights)
    total = math.fsum(weight / largest for weight in weights)
    return [weight / largest / total for weight in weights]


def _named(scheme: str, count: int, decay: float | None) -> list[float]:
    match scheme:
        case "uniform":
            return [1.0] * count
        case "linear":
            return [float(place) for place in range(1, count + 1)]
        case "ema":
            if decay is None or not 0 < decay < 1:
                raise UsageError('the weights "ema" need a decay above 0 and below 1, such as 0.9')
            # `pow` may round differently on different processors, and a product does not.
            return list(accumulate([decay] * (count - 1), mul, initial=1.0))[::-1]
        case "one_minus_sqrt":
            return _one_minus_sqrt(count - 1)
    raise UsageError(
        f"unknown weights {scheme!r}: use uniform, linear, ema, one_minus_sqrt or a list of numbers"
    )


def _one_minus_sqrt(k: int) -> list[float]:
    """Decay would scale update i by w[i], giving x[0] + sum(w[i] * (x[i] - x[i-1]) for i in 1..k).

    With w[0] = 1 and w[k+1] = 0, collecting the terms of each x[i] leaves it w[i] - w[i+1].
    """
    scales = [1.0, *(1 - math.sqrt(i / k) for i in range(1, k + 1)), 0.0]
    return [scale - following for scale, following in pairwise(scales)]


def running_shares(steps: Sequence[int], decay: float | None, gamma: float | None) -> list[float]:
    """How far each input moves a running average. The first is taken as it is."""
    if gamma is None:
        return [1 - decay if decay and n else 1 / (n + 1) for n in range(len(steps))]
    pairs = zip(accumulate(steps, max), steps[1:], strict=False)
    return [1.0, *(_power_share(previous, step, gamma) for previous, step in pairs)]


def _power_share(previous: int, step: int, gamma: float) -> float:
    """A checkpoint stands for the steps since the previous one, and each step weighs as its power gamma.

    This is the power function average of arXiv 2312.02696. One that arrives after a higher step adds nothing.
    """
    if step <= max(0, previous):
        return 0.0
    # `pow` may round differently on different processors, and decimal arithmetic does not.
    exact = Context(prec=30, traps=[])
    return float(exact.subtract(1, exact.power(exact.divide(max(0, previous), step), Decimal(gamma + 1))))


def running_weights(steps: Sequence[int], decay: float | None, gamma: float | None) -> list[float]:
    """What each input of a running average weighs in the end."""
    if decay is None and gamma is None:
        return [1 / len(steps)] * len(steps)
    return weights_of_shares(running_shares(steps, decay, gamma)[1:])


def weights_of_shares(shares: Sequence[float]) -> list[float]:
    """What the steps `acc += share * (x - acc)` leave of the first `acc`, and of each `x`."""
    if not all(0 <= share <= 1 for share in shares):
        raise UsageError("each share of a running average must be from 0 to 1")
    weights = []
    left = 1.0
    for share in reversed(shares):
        weights.append(share * left)
        left *= 1 - share
    return [left, *reversed(weights)]
