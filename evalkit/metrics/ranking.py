"""Exact AUROC and average precision for two classes, as scikit-learn defines them."""

import math
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from evalkit.base.errors import InputError
from evalkit.metrics import inputs
from evalkit.metrics.contract import check_mergeable

_WINDOW = 4096


class _Ranking:
    """On the CPU it keeps the scores of each class apart, and so needs no labels."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._scores: tuple[list[NDArray[Any]], list[NDArray[Any]]] = ([], [])
        self._unsplit: list[tuple[torch.Tensor, torch.Tensor]] = []  # splitting them would sync

    def update(self, output: Any, target: Any) -> None:
        scores, truth = self._checked(*inputs.as_pair(output, target))
        if inputs.uses_numpy(scores):
            for kept, part in zip(self._scores, _split(scores, truth), strict=True):
                kept.append(part)
        else:
            labels = torch.where((truth == 0) | (truth == 1), truth.to(torch.uint8), 2)
            self._unsplit.append((scores.clone(), labels))

    def _checked(self, output: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if output.ndim == 2 and output.shape[1] == 2 and target.numel() == len(output):
            raise InputError(
                f"{type(self).__name__} needs one score for each sample, and the output has two. "
                "Pass output.softmax(1)[:, 1], with Apply if need be."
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
        check_mergeable(self, other)
        for kept, theirs in zip(self._scores, other._scores, strict=True):
            kept.extend(theirs)  # shared, as they are never written to
        self._unsplit += other._unsplit

    def _sorted(self) -> tuple[Any, Any]:
        """The negatives' and the positives' scores, ascending: tensors if a device has them."""
        if len({scores.device for scores, _ in self._unsplit}) == 1 and not any(self._scores):
            scores, labels = (torch.cat(column) for column in zip(*self._unsplit, strict=True))
            _check(bool(scores.isnan().any()), bool((labels > 1).any()))
            scores = scores.to(torch.uint8) if scores.dtype == torch.bool else scores
            return scores[labels == 0].sort().values, scores[labels == 1].sort().values
        late = [_split(scores.cpu(), labels.cpu()) for scores, labels in self._unsplit]
        sides = [[*kept, *(pair[side] for pair in late)] for side, kept in enumerate(self._scores)]
        negatives, positives = (np.concatenate(side or [np.empty(0)]) for side in sides)
        negatives.sort()
        positives.sort()
        return negatives, positives


def _check(nan: bool, bad_label: bool) -> None:
    if nan:
        raise inputs.label_error("output", inputs.NAN_LABEL, 2)
    if bad_label:
        raise InputError("The target holds a label out of range. It must hold only 0 and 1.")


def _split(scores: torch.Tensor, truth: torch.Tensor) -> tuple[NDArray[Any], NDArray[Any]]:
    values, labels = inputs.as_numpy(scores), inputs.as_numpy(truth)
    negatives, positives = (values.take(np.flatnonzero(labels == side)) for side in (0, 1))
    _check(bool(np.isnan(values.max(initial=0))), len(negatives) + len(positives) < len(values))
    return negatives, positives


def _below(haystack: Any, needles: Any, inclusive: bool = False) -> Any:
    """How many of `haystack` lie below each of `needles`. Both are sorted."""
    if isinstance(haystack, torch.Tensor):
        return torch.searchsorted(haystack, needles, right=inclusive)
    # A stretch of needles can only land in a short stretch of the haystack, which fits the cache.
    side: Any = "right" if inclusive else "left"
    bounds = [*np.searchsorted(haystack, needles[::_WINDOW], side).tolist(), len(haystack)]
    counts = np.empty(len(needles), np.int64)
    for at, start in enumerate(range(0, len(needles), _WINDOW)):
        part, window = slice(start, start + _WINDOW), haystack[bounds[at] : bounds[at + 1]]
        np.add(np.searchsorted(window, needles[part], side), bounds[at], out=counts[part])
    return counts


class AUROC(_Ranking):
    """The chance that a positive scores above a negative. A tie counts half."""

    _borrows = True

    def compute(self) -> float:
        negatives, positives = self._sorted()
        pairs = len(negatives) * len(positives)
        if not pairs:
            return math.nan
        few, many = sorted((positives, negatives), key=len)
        below = _below(many, few)
        tied = many[below.clip(max=len(many) - 1)] == few
        ties = int(_below(many, few[tied], inclusive=True).sum()) - int(below[tied].sum())
        doubled = 2 * int(below.sum()) + ties
        return (doubled if few is positives else 2 * pairs - doubled) / (2 * pairs)


class AveragePrecision(_Ranking):
    """The mean, over the positives, of the precision at each one's score."""

    _borrows = True

    def compute(self) -> float:
        negatives, positives = self._sorted()
        if not len(positives):
            return math.nan
        hits, false = (len(side) - _below(side, positives) for side in (positives, negatives))
        if isinstance(hits, torch.Tensor):
            hits, false = hits.cpu().numpy(), false.cpu().numpy()
        return float(np.mean(hits / (hits + false)))
