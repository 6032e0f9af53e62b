"""AUROC and average precision for several classes or labels: each against all the rest."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from evalkit.base.checks import one_of, whole_number
from evalkit.base.errors import InputError
from evalkit.metrics.faults import NAN_LABEL, Strays, check_labels, label_error, not_binary
from evalkit.metrics.kernels import choice, sorted_keys
from evalkit.metrics.labels import inputs, masks

Pair = tuple[torch.Tensor, torch.Tensor]
# From the number of samples, and for each positive in ascending order: how many samples score
# below it, how many at most as much, and how many positives below it.
Score = Callable[[int, Any, Any, Any], float]

_ONE = 0.05  # how far from 1 probabilities may sum, in bf16


class ByClass(NamedTuple):
    columns: int
    is_multilabel: bool
    average: str

    @classmethod
    def of(cls, classes: Any, labels: Any, average: Any) -> "ByClass | None":
        if classes is not None and labels is not None:
            raise InputError("Pass num_classes if a sample has one class, or else num_labels.")
        average = "macro" if average is None else average
        one_of("average", average, ("macro", "weighted", "micro", "none"))
        if classes is None and labels is None:
            return None
        if classes is None:
            return cls(whole_number("num_labels", labels), True, average)
        return cls(whole_number("num_classes", classes, 2), False, average)

    def kept(self, output: torch.Tensor, target: torch.Tensor, strays: Strays) -> Pair:
        """Copies, with a row for each class."""
        shape = output.shape if self.is_multilabel else (*output.shape[:1], *output.shape[2:])
        if not self.is_multilabel and target.shape == output.shape and output.ndim > 1:
            target = masks.labels_of(target, "target")
        truth = inputs.without_channel(target, shape)
        if output.shape[1:2] != (self.columns,) or truth is None:
            raise InputError(
                f"The output must be (N, {self.columns}, ...) scores, and the target "
                f"{'0s and 1s of that shape' if self.is_multilabel else '(N, ...) labels'}. Got "
                f"{tuple(output.shape)} and {tuple(target.shape)}."
            )
        scores = output.float() if output.element_size() < 4 else output
        if not self.is_multilabel:
            return _by_row(scores), inputs.integers(truth).reshape(-1).to(torch.int64, copy=True)
        strays.note(truth, not_binary(truth))
        return _by_row(scores), _by_row(truth != 0)

    def compute(self, batches: list[Pair], score: Score) -> Any:
        if not batches:
            return [math.nan] * self.columns if self.average == "none" else math.nan
        if len({scores.device for scores, _ in batches}) > 1:
            batches = [(scores.cpu(), truth.cpu()) for scores, truth in batches]
        scores, truth = (torch.cat(column, -1) for column in zip(*batches, strict=True))
        self._check(scores, truth)
        marks = (
            truth.bool()
            if self.is_multilabel
            else truth == torch.arange(self.columns, device=truth.device)[:, None]
        )
        if self.average == "micro":
            scores, marks = scores.view(1, -1), marks.view(1, -1)
        counts = [_ranks(*row, scores.numel()) for row in zip(scores, marks, strict=True)]
        values = np.array([score(scores.shape[1], *it) for it in counts])
        if self.average == "none":
            return values.tolist()
        weights = np.array([len(it[0]) if self.average == "weighted" else 1 for it in counts])
        known = ~np.isnan(values)
        return float(np.average(values[known], None, weights[known])) if known.any() else math.nan

    def _check(self, scores: torch.Tensor, truth: torch.Tensor) -> None:
        if not truth.numel():
            return
        if scores.max().isnan():
            raise label_error("output", NAN_LABEL, 2)
        if self.is_multilabel:
            return
        check_labels("target", torch.stack(truth.aminmax()).cpu().numpy(), self.columns)
        if ((scores.sum(0) - 1).abs() > _ONE).any():
            raise InputError(
                "With num_classes, each sample's scores must be probabilities that sum to 1, as "
                "logits would rank the samples differently. Pass output.softmax(1), with Apply."
            )


def _by_row(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.movedim(1, 0).clone(memory_format=torch.contiguous_format).flatten(1)


def _ranks(scores: Any, marks: Any, job: int) -> tuple[Any, Any, Any]:
    """It uses `scores` up."""
    if choice.uses_numpy(scores):
        library: Any = np
        positives = sorted_keys(scores.numpy()[marks.numpy()], job)
        every = sorted_keys(scores.numpy(), job)
    else:
        library, every, positives = torch, scores.sort().values, scores[marks].sort().values
    below, up_to, among = (
        torch.as_tensor(library.searchsorted(haystack, positives, side=side)).cpu().numpy()
        for haystack, side in ((every, "left"), (every, "right"), (positives, "left"))
    )
    return below, up_to, among


def area_under_the_curve(samples: int, below: Any, up_to: Any, among: Any) -> float:
    pairs = len(below) * (samples - len(below))
    return (
        (int(below.sum()) + int(up_to.sum()) - len(below) ** 2) / (2 * pairs) if pairs else math.nan
    )


def average_precision(samples: int, below: Any, up_to: Any, among: Any) -> float:
    return float(np.mean((len(below) - among) / (samples - below))) if len(below) else math.nan
