"""What the metrics on class labels have in common."""

import math
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from evalkit.base.checks import whole_number
from evalkit.base.errors import InputError
from evalkit.metrics import cases, inputs
from evalkit.metrics.contract import check_mergeable
from evalkit.metrics.faults import LabelFaults
from evalkit.metrics.kernels import choice
from evalkit.metrics.sums import Sum


class LabelMetric:
    """Its state is sums by name, and its public attributes are its settings."""

    _SUMS: tuple[str, ...]

    def __init__(self, num_classes: int, threshold: float | None) -> None:
        self.num_classes = whole_number("num_classes", num_classes, minimum=2)
        is_number = isinstance(threshold, Real) and not math.isnan(threshold)
        if threshold is not None and not (is_number and self.num_classes == 2):
            raise InputError(
                "threshold is a number that splits one channel of scores into two classes, so it "
                f"needs num_classes=2. Got threshold={threshold!r} and num_classes={num_classes}."
            )
        self.threshold = threshold
        self.reset()

    def reset(self) -> None:
        self._sums = {name: Sum() for name in self._SUMS}
        self._faults = LabelFaults(self.num_classes)

    @property
    def shrink(self) -> Any:
        """None for a subclass of the user's, whose `update` may need the scores."""
        is_ours = type(self).__module__.startswith("evalkit.metrics.")
        return inputs.ToLabels(self.num_classes, self.threshold) if is_ours else None

    def merge(self, other: Self) -> None:
        check_mergeable(self, other, *(name for name in vars(self) if not name.startswith("_")))
        self._faults.merge(other._faults)
        for name, total in self._sums.items():
            total.merge(other._sums[name])

    def _read(self, name: str, *shape: int) -> NDArray[Any]:
        self._faults.check()
        return np.broadcast_to(self._sums[name].read(), shape)


class CaseMetric(LabelMetric):
    """Averages over the classes within a case, and then over the cases.

    A class that a case's truth lacks is left out of that case, and counted as excluded.
    """

    _SUMS = ("by_class", "by_case", "present", "cases", "missed")
    _SCORES: tuple[str, ...]
    _MORE_IS_BETTER: bool

    def __init__(self, num_classes: int, threshold: float | None) -> None:
        super().__init__(num_classes, threshold)
        choice.compiled_for(
            choice.WORTH_COMPILING
        )  # now, and not in the first batch of each worker

    @property
    def higher_is_better(self) -> dict[str, Any]:
        scores = dict.fromkeys(self._SCORES, self._MORE_IS_BETTER)
        return {**scores, "per_class": scores}

    def _add_cases(self, scores: torch.Tensor, present: torch.Tensor) -> None:
        """`scores` is (score, case, class), and `present` is (case, class)."""
        scores = torch.where(present, scores, 0.0)
        classes = present.sum(1)
        if cases.are_wanted():
            cases.give(self, self._columns(scores, present))
        self._sums["by_class"].add(scores.sum(1))
        self._sums["by_case"].add((scores.sum(2) / classes.clamp(min=1)).sum(1))
        self._sums["present"].add(present.sum(0))
        self._sums["cases"].add(
            torch.stack([torch.ones_like(classes), classes.clamp(max=1)]).sum(1)
        )

    def _columns(self, scores: torch.Tensor, present: torch.Tensor) -> dict[str, torch.Tensor]:
        """NaN where a case's truth lacks the class, or all classes."""
        columns = dict(zip(self._SCORES, scores.sum(2) / present.sum(1), strict=True))
        if (classes := present.shape[1]) > 1:
            for name, by_class in zip(self._SCORES, scores.where(present, math.nan), strict=True):
                labels = range(self.num_classes - classes, self.num_classes)
                columns |= {f"{name}_{it}": own for it, own in zip(labels, by_class.T, strict=True)}
        return columns

    def _averages(self, first_class: int) -> dict[str, Any]:
        classes, names = self.num_classes - first_class, self._SCORES
        present, (seen, scored) = self._read("present", classes), self._read("cases", 2)
        overall = ratio(self._read("by_case", len(names)), scored)
        by_class = ratio(self._read("by_class", len(names), classes), present)
        return {
            **dict(zip(names, overall.tolist(), strict=True)),
            "per_class": {
                "class": list(range(first_class, self.num_classes)),
                **dict(zip(names, by_class.tolist(), strict=True)),
                "cases": present.tolist(),
            },
            "cases": int(scored),
            "excluded": int(seen * classes - present.sum()),
        }


def ratio(top: Any, bottom: Any) -> NDArray[np.float64]:
    """NaN where there was nothing to count."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(np.true_divide(top, bottom))
