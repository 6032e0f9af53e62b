"""Distances between predicted and true surfaces, as MONAI defines them."""

import importlib
from collections.abc import Iterable
from typing import Any

import torch

from evalkit.base.errors import InputError
from evalkit.metrics import kernels
from evalkit.metrics.labelled import CaseMetric, Sums
from evalkit.metrics.labels import inputs
from evalkit.metrics.labels.spacing import checked_spacing, for_each_case, of_the_affine


class SurfaceDistance(CaseMetric):
    """Hausdorff, hd95 and average symmetric surface distance of each class, in 2D or 3D.

    It gives `hausdorff`, `hd95`, `assd`, `per_class`, `cases`, `excluded` and `missed`, by MONAI's
    definitions. It scores the same classes as `Dice`, and averages as that does.

    A surface is the voxels that share a face with another class or with the volume's edge. `hd95`
    is the larger of the two directed 95th percentiles. A class that is in a case's truth but not in
    its prediction is infinitely far off, and is counted as `missed`. Labels shaped `(N, 1, H, W)`
    are 2D, unless `spacing` has three numbers.

    Args:
        spacing: The size of a pixel, as a number or one for each axis. By default it is that of
            each MONAI MetaTensor, and 1 for other data. "affine" insists on a MetaTensor.
        include_background, threshold: As for `Dice`.

    For a spacing for each case, give `update` a third argument shaped `(cases, axes)`. In
    `evaluate`, let `truth` return `(label, spacing)`, and pass
    `Apply(lambda output, truth: (output, *truth), SurfaceDistance(3))`.
    """

    _needs_no_copy = _exact = True
    _SCORES = ("hausdorff", "hd95", "assd")
    _MORE_IS_BETTER = False
    _fewest_mask_dimensions = 4
    _uses_affine = _has_no_spacing = include_background = False

    def __init__(
        self,
        num_classes: int,
        spacing: float | Iterable[float] | str | None = None,
        *,
        include_background: bool = False,
        threshold: float | None = None,
    ) -> None:
        super().__init__(num_classes, include_background, threshold)
        self._uses_affine = isinstance(spacing, str) and spacing == "affine"
        self._has_no_spacing = spacing is None
        self.spacing = checked_spacing(1.0 if spacing is None or self._uses_affine else spacing)
        importlib.import_module("scipy.ndimage")  # now, and not in the middle of the first batch
        importlib.import_module("scipy.spatial")

    @property
    def higher_is_better(self) -> dict[str, Any]:
        return {**super().higher_is_better, "missed": False}

    def update(self, output: Any, target: Any, spacing: Any = None) -> None:
        self._add(output, target, spacing, of_the_affine(target, output, blank=self._uses_affine))

    def _add_labels(self, output: torch.Tensor, target: torch.Tensor, *spacings: Any) -> None:
        predicted, truth = inputs.label_pair(output, target, self.num_classes, self.threshold)
        if truth.ndim > 3 and truth.shape[1] == 1 and len(self.spacing) != truth.ndim - 1:
            predicted, truth = predicted.squeeze(1), truth.squeeze(1)
        if (sizes := self._sizes(truth.shape, *spacings)) is None:
            return
        scores = self._distances(predicted, truth, self.num_classes, sizes)
        if self.include_background:
            scores = torch.cat([self._of_a_mask(predicted == 0, truth == 0, sizes), scores], 2)
        self._add_scores(scores, self._sums)

    def _add_labels_too(self, output: torch.Tensor, target: torch.Tensor, *_: Any) -> None:
        """A second reading would double the time of a slow metric."""
        raise InputError(
            f"Some batches are labels, and one shaped {tuple(target.shape)} could be masks. If all "
            "are labels, say so with a channel on the target: target[:, None]."
        )

    def _add_masks(self, found: torch.Tensor, truth: torch.Tensor, sums: Sums, *given: Any) -> None:
        sizes = self._sizes(truth[:, 0].shape, *given)
        labels = range(self._first_class, self.num_classes)
        each = [self._of_a_mask(found[:, it], truth[:, it] != 0, sizes) for it in labels]
        self._add_scores(torch.cat(each, 2), sums)

    def _add_scores(self, scores: torch.Tensor, sums: Sums) -> None:
        self._add_cases(scores, ~scores[0].isnan(), sums)
        sums["missed"].add(scores[0].isinf().sum())

    def _of_a_mask(self, found: Any, truth: Any, sizes: Any) -> torch.Tensor:
        pair = inputs.as_pair(found[:, None], truth)
        return self._distances(*inputs.label_pair(*pair, 2, None), 2, sizes)

    def _distances(self, predicted: Any, truth: Any, classes: int, sizes: Any) -> torch.Tensor:
        """Shaped (score, case, class but 0)."""
        if len(set(sizes)) == 1:
            return kernels.surface_distances(predicted, truth, classes, sizes[0], self._faults)
        each = [
            kernels.surface_distances(ours[None], theirs[None], classes, own, self._faults)
            for ours, theirs, own in zip(predicted, truth, sizes, strict=True)
        ]
        return torch.cat(each, 1)

    def _sizes(
        self, shape: tuple[int, ...], given: Any, affine: Any
    ) -> list[tuple[float, ...]] | None:
        """Each case's spacing, for labels of that shape. None if there is nothing to score."""
        axes = len(shape) - 1
        if axes not in (2, 3) or len(self.spacing) not in (1, axes):
            raise InputError(
                f"SurfaceDistance needs labels shaped (N, H, W) or (N, D, H, W), and a spacing for "
                f"each axis. Got the shape {tuple(shape)} and the spacing {self.spacing}."
            )
        if 0 in shape:
            return None
        cases = shape[0]
        if given is None and (self._uses_affine or (self._has_no_spacing and affine is not None)):
            if affine is None or affine.size != cases * affine.shape[-1]:
                raise InputError(
                    "SurfaceDistance needs a MetaTensor with an affine for each case, and "
                    "torch.stack keeps only the first. Batch them with monai.data.DataLoader, or "
                    "pass spacing=, or give update() each case's spacing."
                )
            given = affine.reshape(cases, -1)[:, :axes]
        if given is None:
            return [self.spacing * (axes // len(self.spacing))] * cases
        return list(map(tuple, for_each_case(given, cases, axes).tolist()))

    def compute(self) -> dict[str, Any]:
        return {**self._averages(), "missed": int(self._read("missed"))}
