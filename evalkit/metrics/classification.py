"""Accuracy, precision, recall, F1 and IoU, as scikit-learn defines them."""

import math
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from evalkit.base.checks import whole_number
from evalkit.base.errors import InputError
from evalkit.metrics import cases, kernels
from evalkit.metrics.faults import NAN_LABEL
from evalkit.metrics.kernels.argmax import largest
from evalkit.metrics.kernels.counts_numpy import SMALL
from evalkit.metrics.labelled import LabelMetric, Sums, ratio
from evalkit.metrics.labels import inputs, masks
from evalkit.metrics.sums import Sum
from evalkit.timing.phases import SAMPLE_NOTES

_MOST_WAITING = 32


class Classification(LabelMetric):
    """Scores over every label in the data, so also token accuracy and dataset mIoU.

    It gives `accuracy`, `top_K`, and the macro `precision`, `recall`, `f1` and `iou`, with their
    `per_class` lists and `support`. They are scikit-learn's, with `zero_division=0`. A class in
    neither the targets nor the predictions is left out of the averages, and is NaN in the lists.

    How `update(output, target)` reads its data:
    - Integers and booleans, `(N, ...)` or `(N, 1, ...)`, are labels. So is a target of whole
      floats, and a side that alone is one-hot.
    - An output of floats, `(N, classes, ...)`, is scores. A tie goes to the lower class.
    - If both sides are `(N, classes, ...)` 0s and 1s in every batch, they are masks, which may
      overlap. `accuracy` is then the share of samples with every label right. To say that such data
      is labels, give the target a channel: `target[:, None]`.

    Args:
        ignore_index: A target with this label is skipped, and its class leaves the averages. To
            predict it is a miss.
        top_k: Each K for a top-K accuracy. It needs scores.
        threshold: For one channel of scores, the value above which it is class 1. For a target of
            masks, the value above which each channel is its class's mask.
    """

    _needs_no_copy = _exact = True
    _SUMS = ("counts", "top_k")
    _waiting: list[NDArray[Any]]

    def __init__(
        self,
        num_classes: int,
        ignore_index: int | None = None,
        top_k: Iterable[int] = (),
        *,
        threshold: float | None = None,
    ) -> None:
        super().__init__(num_classes, threshold)
        if ignore_index is not None:
            ignore_index = whole_number("ignore_index", ignore_index, NAN_LABEL + 1)
        self.ignore_index = ignore_index
        ks = top_k if isinstance(top_k, Iterable) else [top_k]
        self.top_k = tuple(whole_number("Each of top_k", k) for k in ks)

    @property
    def higher_is_better(self) -> dict[str, Any]:
        by_class = dict.fromkeys(("precision", "recall", "f1", "iou"), True)
        overall = dict.fromkeys(("accuracy", *(f"top_{k}" for k in self.top_k)), True)
        return {**overall, **by_class, "per_class": by_class}

    @property
    def shrink(self) -> Any:
        return None if self.top_k else super().shrink

    def update(self, output: Any, target: Any) -> None:
        self._add(output, target)

    @property
    def _fewest_mask_dimensions(self) -> float:  # type: ignore[override]
        return math.inf if self.top_k else 2

    def _add_masks(self, found: torch.Tensor, truth: torch.Tensor, sums: Sums, *_: Any) -> None:
        ignored, counted = self.ignore_index, torch.ones_like(found)
        if ignored is not None and 0 <= ignored < self.num_classes:
            counted &= (truth[:, ignored] == 0).unsqueeze(1)
        elif ignored is not None:
            counted &= ~masks.is_label(truth, ignored)
        found, truth, places = found & counted, (truth != 0) & counted, counted.any(1)
        right = (found == truth).all(1) & places
        if ignored is not None and 0 <= ignored < self.num_classes:
            found[:, ignored] = False  # a miss, which is not that class's
        sums["counts"].add(masks.counts(found, truth).sum(0))
        sums["matches"].add(torch.stack([right.sum(), places.sum()]))
        if cases.are_wanted():
            hits, sizes = (it.reshape(len(it), -1).sum(1) for it in (right, places))
            cases.give(self, {"accuracy": Sum.widen(hits) / sizes}, sizes)

    def _add_labels(self, output: torch.Tensor, target: torch.Tensor, *_: Any) -> None:
        classes = self.num_classes
        if inputs.are_large_scores(output, target, classes) and not (
            self.top_k or self.threshold is not None or cases.are_wanted()
        ):
            counts = kernels.class_counts_of_scores(output, target, self.ignore_index)
            if counts is not None:
                self._sums["counts"].add(counts)
                return
        predicted, truth = inputs.label_pair(output, target, classes, self.threshold)
        if self.top_k and output.shape != (len(truth), classes, *truth.shape[1:]):
            raise InputError("top_k needs a score for every class, and the output has none.")
        if not (isinstance(truth, np.ndarray) and self._set_aside(predicted, truth)):
            self._count(predicted, truth)
        if cases.are_wanted() and truth.ndim and len(truth):
            with SAMPLE_NOTES:
                cases.give(self, *self._rows(torch.as_tensor(predicted), torch.as_tensor(truth)))
        if self.top_k:
            truth = torch.as_tensor(truth, dtype=torch.int64, device=output.device)
            self._sums["top_k"].add(self._within_top_k(output, truth))

    def _rows(self, predicted: torch.Tensor, truth: torch.Tensor) -> cases.Rows:
        predicted, truth = (it.reshape(len(it), -1).long() for it in (predicted, truth))
        counts = truth != (NAN_LABEL if self.ignore_index is None else self.ignore_index)
        columns = {"accuracy": Sum.widen(((predicted == truth) & counts).sum(1)) / counts.sum(1)}
        if truth.shape[1] == 1:
            columns |= {"predicted": predicted[:, 0].clone(), "target": truth[:, 0].clone()}
        return cases.Rows(columns, counts.sum(1))

    def _count(self, predicted: Any, truth: Any) -> None:
        classes, ignore = self.num_classes, self.ignore_index
        self._sums["counts"].add(
            kernels.class_counts(predicted, truth, classes, self._faults, ignore)
        )

    def _set_aside(self, predicted: NDArray[Any], truth: NDArray[Any]) -> bool:
        """Small batches wait to be counted together, once their labels are known to be good."""
        if not 0 < truth.size < SMALL:
            return False
        pair = np.array((predicted, truth), np.int64)
        if largest(pair.view(np.uint64)) >= self.num_classes:  # negatives look huge
            return False
        self._waiting.append(pair.reshape(2, -1))
        if len(self._waiting) >= _MOST_WAITING:
            self._count_waiting()
        return True

    def _count_waiting(self) -> None:
        if self._waiting:
            self._count(*np.concatenate(self._waiting, 1))
            self._waiting = []

    def reset(self) -> None:
        super().reset()
        self._waiting = []

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._waiting += other._waiting
        self._count_waiting()

    def _within_top_k(self, scores: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
        """Ties go to the lower class, as in argmax, so that top-1 is the accuracy."""
        true = truth.clamp(0, scores.shape[1] - 1).unsqueeze(1)
        own = scores.gather(1, true)
        labels = torch.arange(scores.shape[1], device=scores.device).view(
            -1, *[1] * (truth.ndim - 1)
        )
        ahead = torch.where(labels < true, scores >= own, scores > own).sum(1)
        if self.ignore_index is not None:
            ahead.masked_fill_(truth == self.ignore_index, max(self.top_k))
        return torch.stack([(ahead < k).sum() for k in self.top_k])

    def compute(self) -> dict[str, Any]:
        self._count_waiting()
        hits, predicted, actual = self._read("counts", 3, self.num_classes)
        occurs = predicted + actual > 0
        by_class = {
            name: np.where(occurs, top / np.maximum(bottom, 1), np.nan)
            for name, top, bottom in (
                ("precision", hits, predicted),
                ("recall", hits, actual),
                ("f1", 2 * hits, predicted + actual),
                ("iou", hits, predicted + actual - hits),
            )
        }
        within = ratio(self._read("top_k", len(self.top_k)), actual.sum()).tolist()
        right = self._read("matches", 2) if self._reads_masks else (hits.sum(), actual.sum())
        return {
            "accuracy": float(ratio(*right)),
            **{f"top_{k}": value for k, value in zip(self.top_k, within, strict=True)},
            **{name: float(ratio(v[occurs].sum(), occurs.sum())) for name, v in by_class.items()},
            "per_class": {
                **{name: values.tolist() for name, values in by_class.items()},
                "support": actual.tolist(),
            },
        }
