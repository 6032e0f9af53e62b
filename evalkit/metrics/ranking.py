"""Exact AUROC and average precision, as scikit-learn defines them."""

import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from evalkit.base.errors import InputError
from evalkit.metrics import by_class, cases
from evalkit.metrics.contract import check_mergeable
from evalkit.metrics.faults import NAN_LABEL, Strays, binary_error, label_error, not_binary
from evalkit.metrics.kernels import choice, sorted_keys
from evalkit.metrics.labels import inputs
from evalkit.metrics.sums import Sum

_WINDOW = 4096


class _Ranking:
    """On the CPU it keeps the scores of each class apart, and so needs no labels."""

    higher_is_better = True
    _by_class: by_class.ByClass | None = None
    _average = "macro"
    _SCORE: by_class.Score

    def __init__(
        self,
        num_classes: int | None = None,
        num_labels: int | None = None,
        average: str | None = None,
    ) -> None:
        self._by_class = by_class.ByClass.of(num_classes, num_labels, average)
        self._average = average or "macro"
        self.reset()

    def reset(self) -> None:
        self._scores: tuple[list[NDArray[Any]], list[NDArray[Any]]] = ([], [])
        self._unsplit: list[by_class.Pair] = []  # splitting them would sync
        self._widths: set[int] = set()  # how many labels a sample had, if that was not said
        self._strays = Strays()

    def update(self, output: Any, target: Any) -> None:
        output, target = torch.atleast_1d(*inputs.as_pair(output, target))
        if (layout := self._by_class or self._layout_of(output, target)) is not None:
            self._unsplit.append(layout.kept(output, target, self._strays))
            return
        scores, truth = self._checked(output, target)
        if cases.are_wanted():
            cases.give(self, {"score": Sum.widen(scores).clone(), "label": truth.long().clone()})
        if choice.uses_numpy(scores):
            for kept, part in zip(self._scores, _split(scores, truth), strict=True):
                kept.append(part)
        else:
            self._strays.note(truth, not_binary(truth))
            self._unsplit.append((scores.clone(), truth != 0))

    def _layout_of(self, output: torch.Tensor, target: torch.Tensor) -> by_class.ByClass | None:
        """A table has a column for each label, as in scikit-learn. None for one pool of scores."""
        if self._average == "micro" or not target.numel():
            return None
        width = output.shape[1] if output.ndim > 1 and output.shape == target.shape else 1
        if output.ndim > 3 and width > 1:
            raise InputError(
                f"In scores shaped {tuple(output.shape)}, dimension 1 may be labels or an axis of "
                f"a volume. Pass num_labels={width} to score each label, or else average='micro'."
            )
        self._widths.add(width := width if output.ndim == 2 else 1)
        return by_class.ByClass(width, True, self._average) if width > 1 else None

    def compute(self) -> Any:
        if (stray := self._strays.first()) is not None:
            raise binary_error(stray)
        if len(self._widths) > 1:
            raise InputError(
                f"The batches have from {min(self._widths)} to {max(self._widths)} columns, so "
                "those are not labels. To pool them, as for tokens, pass average='micro'."
            )
        layout, width = self._by_class, max(self._widths, default=1)
        if width > 1:
            layout = by_class.ByClass(width, True, self._average)
        return self._pooled() if layout is None else layout.compute(self._unsplit, self._SCORE)

    def _pooled(self) -> float:
        raise NotImplementedError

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
        check_mergeable(self, other, "_by_class", "_average")
        self._widths |= other._widths
        self._strays.merge(other._strays)
        for kept, theirs in zip(self._scores, other._scores, strict=True):
            kept.extend(theirs)  # shared, as they are never written to
        self._unsplit += other._unsplit

    def _sorted(self) -> tuple[Any, Any]:
        """Keys of the negatives and the positives, ascending: tensors if a device has them."""
        kinds = {(scores.device, scores.dtype) for scores, _ in self._unsplit}
        if len(kinds) == 1 and not any(self._scores):  # torch would round mixed types to join them
            scores, labels = (torch.cat(column) for column in zip(*self._unsplit, strict=True))
            if scores.isnan().any():
                raise label_error("output", NAN_LABEL, 2)
            scores = scores.to(torch.uint8) if scores.dtype == torch.bool else scores
            return scores[labels == 0].sort().values, scores[labels == 1].sort().values
        late = [_split(scores.cpu(), labels.cpu()) for scores, labels in self._unsplit]
        sides = [[*kept, *(pair[side] for pair in late)] for side, kept in enumerate(self._scores)]
        negatives, positives = (np.concatenate(side or [np.empty(0)]) for side in sides)
        return sorted_keys(negatives), sorted_keys(positives)


def _split(scores: torch.Tensor, truth: torch.Tensor) -> tuple[NDArray[Any], NDArray[Any]]:
    values, labels = inputs.as_numpy(scores), inputs.as_numpy(truth)
    if (compiled := choice.compiled_for(len(values))) and values.dtype.kind == "f":
        both, arrays = np.empty_like(values), map(np.ascontiguousarray, (values, labels))
        if (count := compiled.split_by_label(*arrays, both)) >= 0:
            return both[:count], both[count:]
    negatives, positives = (values.take(np.flatnonzero(labels == side)) for side in (0, 1))
    if np.isnan(values.max(initial=0)):
        raise label_error("output", NAN_LABEL, 2)
    if len(negatives) + len(positives) < len(values):
        raise binary_error(labels[not_binary(labels)][0])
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

    It is exact, so it keeps every score. Without positives or without negatives it is NaN, and such
    a class is left out of an average.

    Args:
        num_classes: The output is `(N, classes, ...)` probabilities, and the target is labels or
            one-hot. Each class is scored against the rest.
        num_labels: The output and the target are both `(N, labels, ...)`.
        average: "macro" by default, or "weighted", "micro", or "none" for a list.

    Without `num_classes` or `num_labels`, there is one score, on any scale, for each 0 or 1 in the
    target. Each column of a 2D table is a label, as in scikit-learn, so pass `average="micro"` to
    pool tokens. The pixels of `(N, H, W)` or `(N, 1, ...)` are pooled.
    """

    _needs_no_copy = _exact = True
    _SCORE = staticmethod(by_class.area_under_the_curve)

    def _pooled(self) -> float:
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

    Tied scores are grouped, so their order does not matter. It is NaN without positives, and 1
    without negatives. It takes several classes or labels as `AUROC` does.
    """

    _needs_no_copy = _exact = True
    _SCORE = staticmethod(by_class.average_precision)

    def _pooled(self) -> float:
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
