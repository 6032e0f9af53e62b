"""Dice and IoU for each case, as MONAI defines them."""

from typing import Any

import torch

from evalkit.metrics import kernels
from evalkit.metrics.labelled import CaseMetric, Sums
from evalkit.metrics.labels import inputs, masks
from evalkit.metrics.sums import Sum


class Dice(CaseMetric):
    """Overlap of each case's predicted and true regions. Dimension 0 counts the cases.

    It gives `dice`, `iou`, `per_class`, `cases` and `excluded`, as MONAI does with
    `ignore_empty=True`. It averages over the classes of a case, and then over the cases.

    A class that a case's truth lacks is left out of that case, even if it is predicted. `excluded`
    counts those pairs. A case with no class left is not among `cases`. A class that is true and
    never predicted scores 0.

    Args:
        include_background: Score class 0 too. Masks with no channel for the background need this,
            as in BraTS, since channel 0 is class 0.
        threshold: As for `Classification`, which also says how labels, scores and masks are read.
    """

    _needs_no_copy = _exact = True
    _SCORES = ("dice", "iou")
    _MORE_IS_BETTER = True

    def __init__(
        self, num_classes: int, include_background: bool = False, *, threshold: float | None = None
    ) -> None:
        super().__init__(num_classes, include_background, threshold)

    def update(self, output: Any, target: Any) -> None:
        self._add(output, target)

    def _add_labels(self, output: torch.Tensor, target: torch.Tensor, *_: Any) -> None:
        classes, counts = self.num_classes, None
        if inputs.are_large_scores(output, target, classes) and self.threshold is None:
            counts = kernels.case_counts_of_scores(output, target)
        if counts is None:
            predicted, truth = inputs.label_pair(output, target, classes, self.threshold)
            if not len(truth):
                return
            counts = kernels.case_counts(predicted, truth, classes, self._faults)
        self._add_counts(counts, self._sums)

    def _add_masks(self, found: torch.Tensor, truth: torch.Tensor, sums: Sums, *_: Any) -> None:
        self._add_counts(masks.counts(found, truth != 0), sums)

    def _add_counts(self, counts: torch.Tensor, sums: Sums) -> None:
        hits, guessed, actual = Sum.widen(counts[..., self._first_class :]).unbind(1)
        both = guessed + actual
        self._add_cases(torch.stack([2 * hits / both, hits / (both - hits)]), actual > 0, sums)

    def compute(self) -> dict[str, Any]:
        return self._averages()
