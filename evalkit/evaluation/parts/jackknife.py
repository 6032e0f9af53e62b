"""A 95% interval from the scores without each block, or the reason why it would mislead."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FEWEST_SAMPLES, FEWEST_BLOCKS = 20, 8
_MOST_BIAS = 0.5  # standard errors
_MOST_SKEW = 2.0  # of the values of 20 blocks
_MOST_TIES = 0.6  # of the blocks
_ROUNDING = 2e-5  # of a float32 score, after the jackknife has magnified it
_FOR_SKEW = 1.08  # (z⁴ + 2z² - 3) / 18 at z = 1.96, from the Edgeworth expansion of t
_CHANCE = 3.1  # standard errors of a serial correlation: once in a thousand times
_PLAINLY_ORDERED = 0.72  # the serial correlation of eight batches of two classes is just over this

TOO_FEW = f"There are too few samples. It takes {FEWEST_SAMPLES}"
TOO_FEW_GROUPS = f"There are too few groups. It takes {FEWEST_BLOCKS}"
FEW_DECIDE = "Nearly all samples say the same, or a few stand far out, so more are needed"
BIASED = "The score changes with the number of samples, so it is biased on a part of the data"
NOT_FINITE = "The score is not a finite number on these samples, or on some of them"


class Estimate(NamedTuple):
    low: float = math.nan
    high: float = math.nan
    why_not: str = ""


def jackknife(
    value: float, left_out: NDArray[Any], sizes: NDArray[Any], paired: bool = False
) -> Estimate:
    """For blocks of unequal sizes. With one sample in each and a mean, it is Student's interval."""
    from scipy import stats

    if round(sizes.sum()) < FEWEST_SAMPLES:
        return Estimate(why_not=TOO_FEW)
    if len(sizes) < FEWEST_BLOCKS:
        return Estimate(why_not=TOO_FEW_GROUPS)
    if not (math.isfinite(value) and np.isfinite(left_out).all()):
        return Estimate(why_not=NOT_FINITE)
    shares = sizes / sizes.sum()
    own = alone(value, left_out, sizes)
    centre = float(np.sum(shares * own))
    pulls = shares * (own - centre)  # how far each block moves the score
    error, noise = math.sqrt(np.sum(pulls**2 / (1 - shares))), _ROUNDING * abs(value)
    if abs(value - centre) > _MOST_BIAS * error + noise:
        return Estimate(why_not=BIASED)
    ties = np.sum(abs(own - np.median(own)) <= max(1e-3 * error, noise))
    few_differ = len(own) - ties < (1 - _MOST_TIES) * min(len(own), FEWEST_SAMPLES)
    # A difference that nearly every block shows is beyond doubt, whatever its spread.
    is_plain = paired and np.mean(own * value > 0) >= 0.9
    skew = abs(float(stats.skew(pulls - pulls.mean()))) if np.ptp(pulls) else 0.0
    stand_out = skew > _MOST_SKEW * math.sqrt(max(1, len(own) / FEWEST_SAMPLES))
    if not is_plain and (few_differ or stand_out):
        return Estimate(why_not=FEW_DECIDE)
    freedom = max(1.0, 1 / np.sum(shares**2) - 1)  # a few large blocks count as few
    margin = float(stats.t.ppf(0.975, freedom)) * error
    if round(sizes.sum()) > len(sizes):  # blocks are few, and skew then makes Student's too narrow
        margin *= 1 + _FOR_SKEW * skew**2 / len(sizes)
    return Estimate(value - margin, value + margin)


def alone(value: float, left_out: NDArray[Any], sizes: NDArray[Any]) -> NDArray[Any]:
    """What each block alone says of the score."""
    with np.errstate(invalid="ignore"):
        return value + (sizes.sum() / sizes - 1) * (value - left_out)


def is_ordered(values: NDArray[Any], sizes: NDArray[Any]) -> bool:
    """Whether neighbours are more alike than by chance, by von Neumann's ratio."""
    count = len(values)
    if count < FEWEST_BLOCKS or not np.isfinite(values).all():
        return False
    if np.ptp(values) <= _ROUNDING * abs(values).max():
        return False
    spread = (values - np.average(values, weights=sizes)) * np.sqrt(sizes)
    correlation = 1 - np.sum(np.diff(spread) ** 2) / (2 * count * spread.var())
    by_chance = _CHANCE * math.sqrt((count - 2) / (count**2 - 1))
    return bool(correlation > min(by_chance, _PLAINLY_ORDERED))
