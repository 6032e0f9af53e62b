"""Distances between predicted and true surfaces, as MONAI defines them."""

import importlib
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from evalkit.base.errors import EvalkitWarning, InputError
from evalkit.metrics import inputs, kernels
from evalkit.metrics.labelled import CaseMetric
from evalkit.metrics.spacing import checked_spacing, for_each_case, of_the_affine


class SurfaceDistance(CaseMetric):
    """Hausdorff, hd95 and average symmetric surface distance of each class but 0, in 2D or 3D.

    `spacing` is the size of a pixel along each axis, or "affine" for that of each MONAI MetaTensor.
    `update` also takes one for each case. A class that is in a case's truth but not in its
    prediction is infinitely far off, and is counted as `missed`.
    """

    _needs_no_copy = _exact = True
    _SCORES = ("hausdorff", "hd95", "assd")
    _MORE_IS_BETTER = False
    _uses_affine = _is_in_pixels = False

    def __init__(
        self,
        num_classes: int,
        spacing: float | Iterable[float] | str | None = None,
        *,
        threshold: float | None = None,
    ) -> None:
        super().__init__(num_classes, threshold)
        self._uses_affine = isinstance(spacing, str) and spacing == "affine"
        self._is_in_pixels = spacing is None
        self.spacing = checked_spacing(1.0 if spacing is None or self._uses_affine else spacing)
        importlib.import_module("scipy.ndimage")  # now, and not in the middle of the first batch
        importlib.import_module("scipy.spatial")

    @property
    def higher_is_better(self) -> dict[str, Any]:
        return {**super().higher_is_better, "missed": False}

    def update(self, output: Any, target: Any, spacing: Any = None) -> None:
        classes, affine = self.num_classes, of_the_affine(target, output)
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
        if spacing is None:
            spacing = self._from_the_affine(affine, len(truth), axes)
        if spacing is None:
            same = self.spacing * (axes // len(self.spacing))
            scores = kernels.surface_distances(predicted, truth, classes, same, self._faults)
        else:
            each = map(tuple, for_each_case(spacing, len(truth), axes).tolist())
            scores = torch.cat(
                [
                    kernels.surface_distances(ours[None], theirs[None], classes, own, self._faults)
                    for ours, theirs, own in zip(predicted, truth, each, strict=True)
                ],
                1,
            )
        self._add_cases(scores, ~scores[0].isnan())
        self._sums["missed"].add(scores[0].isinf().sum())

    def _from_the_affine(self, sizes: Any, cases: int, axes: int) -> Any:
        if self._uses_affine:
            if sizes is None or (sizes.ndim == 1 and cases > 1):
                raise InputError(
                    "spacing='affine' needs a MetaTensor with an affine for each case. Batch them "
                    "with monai.data.DataLoader, or give update() each case's spacing."
                )
            return sizes.reshape(cases, -1)[:, :axes]
        if self._is_in_pixels and sizes is not None and not np.allclose(sizes[..., :axes], 1):
            warnings.warn(
                "SurfaceDistance measures in pixels, and this MetaTensor's affine gives them "
                "another size. Pass spacing='affine' to use it, or spacing=1 to keep to pixels.",
                EvalkitWarning,
                stacklevel=1,
            )
        return None

    def compute(self) -> dict[str, Any]:
        return {**self._averages(first_class=1), "missed": int(self._read("missed"))}
