"""A 95% interval from the scores without each block, or the reason why it would mislead."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FEWEST_SAMPLES, FEWEST_BLOCKS = 20, 8
_MOST_BIAS = 0.5  # standard errors
_MOST_SKEW = 2.0  # of the blocks' values
_MOST_TIES = 0.6  # of the blocks
_ROUNDING = 2e-6  # of a float32 score, after the jackknife has magnified it

TOO_FEW = "There are too few samples"
TOO_FEW_BATCHES = "There are too few batches, and this source's batches cannot be split"
FEW_DECIDE = "Nearly all samples say the same, or a few stand far out, so more are needed"
BIASED = "The score changes with the number of samples, so it is biased on a part of the data"
NOT_FINITE = "The score is not a finite number on these samples, or on some of them"


class Estimate(NamedTuple):
    low: float = math.nan
    high: float = math.nan
    why_not: str = ""


@functools.cache
def _t(freedom: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975))


def jackknife(
    value: float, left_out: NDArray[Any], sizes: NDArray[Any], paired: bool = False
) -> Estimate:
    """For blocks of unequal sizes. With one sample in each and a mean, it is Student's interval."""
    if sizes.sum() < FEWEST_SAMPLES:
        return Estimate(why_not=TOO_FEW)
    if len(sizes) < FEWEST_BLOCKS:
        return Estimate(why_not=TOO_FEW_BATCHES)
    if not (math.isfinite(value) and np.isfinite(left_out).all()):
        return Estimate(why_not=NOT_FINITE)
    times = sizes.sum() / sizes
    own = times * value - (times - 1) * left_out  # what each block alone says of the score
    centre = float(np.sum(own / times))
    error = math.sqrt(np.mean((own - centre) ** 2 / (times - 1)))
    noise = _ROUNDING * abs(value)
    if abs(value - centre) > _MOST_BIAS * error + 10 * noise:
        return Estimate(why_not=BIASED)
    ties = np.sum(abs(own - np.median(own)) <= max(1e-3 * error, 10 * noise))
    few_differ = len(own) - ties < (1 - _MOST_TIES) * min(len(own), FEWEST_SAMPLES)
    # A difference that nearly every block shows is beyond doubt, whatever its spread.
    is_plain = paired and np.mean(own * value > 0) >= 0.9
    if not is_plain and (few_differ or _skew(own) > _MOST_SKEW):
        return Estimate(why_not=FEW_DECIDE)
    margin = _t(len(sizes) - 1) * error
    return Estimate(value - margin, value + margin)


def _skew(values: NDArray[Any]) -> float:
    """Scaled to what 20 blocks of them would have."""
    centred = values - values.mean()
    skew = np.mean(centred**3) / np.mean(centred**2) ** 1.5
    return float(abs(skew)) / math.sqrt(max(1, len(values) / FEWEST_SAMPLES))
