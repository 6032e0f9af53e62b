"""Distances between predicted and true surfaces, as MONAI defines them."""

import importlib
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from evalkit.base.errors import InputError
from evalkit.metrics import inputs, kernels
from evalkit.metrics.labelled import CaseMetric


class SurfaceDistance(CaseMetric):
    """Hausdorff, hd95 and average symmetric surface distance of each class but 0, in 2D or 3D.

    `spacing` is the size of a pixel along each axis. A class that is in a case's truth but not
    in its prediction is infinitely far off, and is counted as `missed`.
    """

    _needs_no_copy = _exact = True
    _SCORES = ("hausdorff", "hd95", "assd")

    def __init__(
        self,
        num_classes: int,
        spacing: float | Iterable[float] | None = None,
        *,
        threshold: float | None = None,
    ) -> None:
        super().__init__(num_classes, threshold)
        self.spacing = _checked_spacing(1.0 if spacing is None else spacing)
        importlib.import_module("scipy.ndimage")  # now, and not in the middle of the first batch
        importlib.import_module("scipy.spatial")

    def update(self, output: Any, target: Any) -> None:
        classes = self.num_classes
        predicted, truth = inputs.label_pair(
            *inputs.as_pair(output, target), classes, self.threshold
        )
        if truth.ndim > 3 and truth.shape[1] == 1 and len(self.spacing) != truth.ndim - 1:
            predicted, truth = predicted.squeeze(1), truth.squeeze(1)
        axes = truth.ndim - 1
        if axes not in (2, 3) or len(self.spacing) not in (1, axes):
            raise InputError(
                f"SurfaceDistance needs labels shaped (N, H, W) or (N, D, H, W), and a spacing for "
                f"each axis. Got the shape {tuple(truth.shape)} and the spacing {self.spacing}."
            )
        if 0 in truth.shape:
            return
        spacing = self.spacing * (axes // len(self.spacing))
        scores = kernels.surface_distances(predicted, truth, classes, spacing, self._faults)
        self._add_cases(scores, ~scores[0].isnan())
        self._sums["missed"].add(scores[0].isinf().sum())

    def compute(self) -> dict[str, Any]:
        return {**self._averages(first_class=1), "missed": int(self._read("missed"))}


def _checked_spacing(spacing: Any) -> tuple[float, ...]:
    try:
        sizes = tuple(np.asarray(spacing, float).reshape(-1).tolist())
    except (TypeError, ValueError):
        sizes = ()
    if not 1 <= len(sizes) <= 3 or not all(0 < size < math.inf for size in sizes):
        raise InputError(
            f"spacing must be a positive number, or one for each axis, not {spacing!r}."
        )
    return sizes
