"""Exact AUROC and average precision, as scikit-learn defines them."""

import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from evalkit.base.errors import InputError
from evalkit.metrics import by_class, cases, inputs
from evalkit.metrics.contract import check_mergeable
from evalkit.metrics.faults import NAN_LABEL, label_error
from evalkit.metrics.kernels import choice
from evalkit.metrics.kernels.sorting import sorted_keys
from evalkit.metrics.sums import Sum

_WINDOW = 4096


class _Ranking:
    """On the CPU it keeps the scores of each class apart, and so needs no labels."""

    higher_is_better = True
    _by_class: by_class.ByClass | None = None

    def __init__(
        self,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: str | None = None,
    ) -> None:
        self._by_class = by_class.ByClass.of(num_classes, num_labels, average)
        self.reset()

    def reset(self) -> None:
        self._scores: tuple[list[NDArray[Any]], list[NDArray[Any]]] = ([], [])
        self._unsplit: list[tuple[torch.Tensor, torch.Tensor]] = []  # splitting them would sync

    def update(self, output: Any, target: Any) -> None:
        if self._by_class is not None:
            self._unsplit.append(self._by_class.kept(*inputs.as_pair(output, target)))
            return
        scores, truth = self._checked(*inputs.as_pair(output, target))
        if cases.are_wanted():
            cases.give(self, {"score": Sum.widen(scores).clone(), "label": truth.long().clone()})
        if choice.uses_numpy(scores):
            for kept, part in zip(self._scores, _split(scores, truth), strict=True):
                kept.append(part)
        else:
            labels = torch.where((truth == 0) | (truth == 1), truth.to(torch.uint8), 2)
            self._unsplit.append((scores.clone(), labels))

    def _checked(self, output: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if output.ndim == 2 and output.shape[1] == 2 and target.numel() == len(output):
            raise InputError(
                f"{type(self).__name__} needs one score for each sample, and the output has two. "
                "Pass output.softmax(1)[:, 1], with Apply if need be, or else num_classes=2."
            )
        if all(
            inputs.without_channel(a, b.shape) is None
            for a, b in [(output, target), (target, output)]
        ):
            raise InputError(
                f"The shapes differ: the output is {tuple(output.shape)} and the target is "
                f"{tuple(target.shape)}. Give one score for each 0 or 1 in the target."
            )
        return output.reshape(-1), target.reshape(-1)

    def merge(self, other: Self) -> None:
        check_mergeable(self, other, "_by_class")
        for kept, theirs in zip(self._scores, other._scores, strict=True):
            kept.extend(theirs)  # shared, as they are never written to
        self._unsplit += other._unsplit

    def _sorted(self) -> tuple[Any, Any]:
        """Keys of the negatives and the positives, ascending: tensors if a device has them."""
        kinds = {(scores.device, scores.dtype) for scores, _ in self._unsplit}
        if len(kinds) == 1 and not any(self._scores):  # torch would round mixed types to join them
            scores, labels = (torch.cat(column) for column in zip(*self._unsplit, strict=True))
            _check(bool(scores.isnan().any()), bool((labels > 1).any()))
            scores = scores.to(torch.uint8) if scores.dtype == torch.bool else scores
            return scores[labels == 0].sort().values, scores[labels == 1].sort().values
        late = [_split(scores.cpu(), labels.cpu()) for scores, labels in self._unsplit]
        sides = [[*kept, *(pair[side] for pair in late)] for side, kept in enumerate(self._scores)]
        negatives, positives = (np.concatenate(side or [np.empty(0)]) for side in sides)
        return sorted_keys(negatives), sorted_keys(positives)


def _check(nan: bool, bad_label: bool) -> None:
    if nan:
        raise label_error("output", NAN_LABEL, 2)
    if bad_label:
        raise InputError("The target holds a label out of range. It must hold only 0 and 1.")


def _split(scores: torch.Tensor, truth: torch.Tensor) -> tuple[NDArray[Any], NDArray[Any]]:
    values, labels = inputs.as_numpy(scores), inputs.as_numpy(truth)
    if (compiled := choice.compiled_for(len(values))) and values.dtype.kind == "f":
        both, arrays = np.empty_like(values), map(np.ascontiguousarray, (values, labels))
        if (count := compiled.split_by_label(*arrays, both)) >= 0:
            return both[:count], both[count:]
    negatives, positives = (values.take(np.flatnonzero(labels == side)) for side in (0, 1))
    _check(bool(np.isnan(values.max(initial=0))), len(negatives) + len(positives) < len(values))
    return negatives, positives


def _windows(haystack: Any, needles: Any) -> Iterator[tuple[int, Any, Any]]:
    """Stretches of two sorted arrays: (values before the window, the window, its needles).

    A stretch of needles can only land in a short stretch of the haystack, which fits the cache.
    """
    if isinstance(haystack, torch.Tensor):
        yield 0, haystack, needles
        return
    for start in range(0, len(needles), _WINDOW):
        part = needles[start : start + _WINDOW]
        first, last = haystack.searchsorted(part[0]), haystack.searchsorted(part[-1], "right")
        yield int(first), haystack[first:last], part


def _places(mask: Any) -> Any:
    return mask.nonzero()[:, 0] if isinstance(mask, torch.Tensor) else mask.nonzero()[0]


def _below(haystack: Any, needles: Any, side: Any = "left") -> Any:
    library: Any = torch if isinstance(haystack, torch.Tensor) else np
    return library.searchsorted(haystack, needles, side=side)


class AUROC(_Ranking):
    """The chance that a positive scores above a negative. A tie counts half.

    With `num_classes` or `num_labels`, each is scored against the rest. `average` is then "macro"
    by default, or "weighted", "micro", or "none" for a list. Without them, several labels for each
    sample are all pooled, which is the micro average.
    """

    _needs_no_copy = _exact = True

    def compute(self) -> Any:
        if self._by_class is not None:
            return self._by_class.compute(self._unsplit, by_class.area_under_the_curve)
        negatives, positives = self._sorted()
        pairs = len(negatives) * len(positives)
        if not pairs:
            return math.nan
        is_array = isinstance(negatives, np.ndarray) and negatives.dtype == positives.dtype
        if is_array and (compiled := choice.compiled_for(len(negatives) + len(positives))):
            won, lost = (
                compiled.pairs_below(negatives, positives),
                compiled.pairs_below(positives, negatives),
            )
            return (pairs + won - lost) / (2 * pairs)
        few, many = sorted((positives, negatives), key=len)
        doubled = 0  # twice the pairs that `few` wins, so that it stays a whole number
        for before, window, needles in _windows(many, few):
            doubled += 2 * before * len(needles)
            if len(window):
                below = _below(window, needles)
                tied = _places(window[below - (below == len(window)) * 1] == needles)
                ties = _below(window, needles[tied], "right") - below[tied]
                doubled += 2 * int(below.sum()) + int(ties.sum())
        return (doubled if few is positives else 2 * pairs - doubled) / (2 * pairs)


class AveragePrecision(_Ranking):
    """The mean, over the positives, of the precision at each one's score.

    It takes several classes or labels as `AUROC` does. Without them, it is the micro average.
    """

    _needs_no_copy = _exact = True

    def compute(self) -> Any:
        if self._by_class is not None:
            return self._by_class.compute(self._unsplit, by_class.average_precision)
        negatives, positives = self._sorted()
        total = 0.0
        for ours, theirs in zip(
            _windows(positives, positives), _windows(negatives, positives), strict=True
        ):
            hits, false = (
                len(side) - before - torch.as_tensor(_below(window, needles), device="cpu").numpy()
                for side, (before, window, needles) in ((positives, ours), (negatives, theirs))
            )
            total += float(np.sum(hits / (hits + false)))
        return total / len(positives) if len(positives) else math.nan
