"""Dice and IoU for each case, as MONAI defines them."""

from typing import Any

import torch

from evalkit.metrics import inputs, kernels
from evalkit.metrics.labelled import CaseMetric
from evalkit.metrics.sums import Sum


class Dice(CaseMetric):
    """Overlap of each case's predicted and true regions. Dimension 0 counts the cases."""

    _needs_no_copy = _exact = True
    _SCORES = ("dice", "iou")
    _MORE_IS_BETTER = True

    def __init__(
        self, num_classes: int, include_background: bool = False, *, threshold: float | None = None
    ) -> None:
        super().__init__(num_classes, threshold)
        self.include_background = bool(include_background)

    def update(self, output: Any, target: Any) -> None:
        classes, counts = self.num_classes, None
        output, target = inputs.as_pair(output, target)
        if inputs.are_large_scores(output, target, classes):
            counts = kernels.case_counts_of_scores(output, target)
        if counts is None:
            predicted, truth = inputs.label_pair(output, target, classes, self.threshold)
            if not len(truth):
                return
            counts = kernels.case_counts(predicted, truth, classes, self._faults)
        hits, guessed, actual = Sum.widen(counts[..., self._first_class :]).unbind(1)
        both = guessed + actual
        self._add_cases(torch.stack([2 * hits / both, hits / (both - hits)]), actual > 0)

    @property
    def _first_class(self) -> int:
        return 0 if self.include_background else 1

    def compute(self) -> dict[str, Any]:
        return self._averages(self._first_class)
