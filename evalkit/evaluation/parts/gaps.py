"""How far a paired difference may be off, at any level. Where the evidence is thin, it is wide."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalkit.evaluation.parts.jackknife import alone


class LeftOutScores(NamedTuple):
    """A score, and what it is without each block of the samples."""

    value: float
    without: NDArray[Any]
    sizes: NDArray[Any]
    is_a_mean: bool = False  # so that each block that has a size has a say in it

    def pulls(self) -> NDArray[Any]:
        """How far each block moves the score. Their squares add up to its variance."""
        shares, own = self.sizes / self.sizes.sum(), alone(self.value, self.without, self.sizes)
        return shares * (own - np.sum(shares * own)) / np.sqrt(1 - shares)

    def bias(self) -> float:
        """By how much it falls as the logarithm of the number of samples grows by 1."""
        own = alone(self.value, self.without, self.sizes)
        return self.value - float(np.average(own, weights=self.sizes))

    def gap_to_zero(self) -> "Gap":
        return Gap.between(self, LeftOutScores(0.0, 0 * self.sizes, self.sizes))

    def error(self) -> float:
        """The standard error, or infinity."""
        return self.gap_to_zero().error

    def minus(self, other: "LeftOutScores") -> "LeftOutScores":
        sizes = (self.sizes + other.sizes) / 2
        counted = sizes > 0
        without = (self.without - other.without)[counted]
        return LeftOutScores(self.value - other.value, without, sizes[counted])


class Gap(NamedTuple):
    value: float
    error: float = math.inf
    freedom: float = 1.0
    step: float = math.inf  # by which one more block that differed might move it
    bias: float = 0.0

    @classmethod
    def between(cls, ours: LeftOutScores, theirs: LeftOutScores) -> "Gap":
        """`ours` minus `theirs`, which must have the same blocks."""
        with np.errstate(all="ignore"):
            gap = ours.minus(theirs)
            if len(gap.sizes) < 2 or not np.isfinite(pulls := gap.pulls()).all():
                return cls(gap.value)
            own = (it._replace(sizes=it.sizes + 1e-9).pulls() for it in (ours, theirs))
        noise, count = 1e-12 * max(abs(ours.value), abs(theirs.value)), len(pulls)
        shared = abs(gap.value) / count if ours.is_a_mean else 0.0
        step = max(shared, *(abs(it).max() for it in (pulls, *own)))
        if (error := math.hypot(*pulls.tolist())) <= noise:
            return cls(gap.value, 0.0, 0.0, step if step > noise else math.inf, gap.bias())
        # Satterthwaite's count: a variance that comes from a few blocks is no surer than those.
        uneven = float(np.sum((pulls / error) ** 4)) - 1 / count
        return cls(gap.value, error, min(count - 1, 2 / max(uneven, 1e-9)), step, gap.bias())

    def margin(self, chance: float) -> float:
        """The true difference is further off, to one given side, with at most this chance.

        Student's t needs blocks that differ. If few or none do, the bound for a rare event holds.
        """
        from scipy import special

        rare = -special.ndtri(chance) * self.error - math.log(chance) * self.step
        usual = -special.stdtrit(self.freedom, chance) * self.error if self.error else math.inf
        return float(min(usual, rare))
