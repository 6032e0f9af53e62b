"""Counts for each class, on the CPU: its hits, how often it was predicted, and how often true.

The state is three rows, so it grows with the classes and not with their square.
"""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from evalkit.metrics.faults import check_labels
from evalkit.metrics.kernels import argmax, choice

_CHUNK = 1 << 20  # labels at a time, which bounds the temporaries
MOST_PAIRS = 1 << 16  # up to here, one histogram of pairs beats three of labels
_LANES = 4
_NO_LABEL = -(2**63) + 12345
SMALL = 4096  # below this many labels, a call costs more than the counting


def count(
    predicted: NDArray[Any], truth: NDArray[Any], classes: int, ignore: int | None = None
) -> NDArray[np.int64]:
    """A (3, classes) array. A bad label raises, unless its target is ignored."""
    predicted, truth = predicted.reshape(-1), truth.reshape(-1)
    if len(truth) < SMALL:
        return _count(predicted, truth, None, classes, ignore)
    if (counts := _count_compiled(predicted, truth, classes, ignore)) is not None:
        return counts
    starts = _run_starts(predicted, truth)
    if starts is not None:
        lengths = np.diff(starts, append=len(truth))
        return _count(predicted[starts], truth[starts], lengths, classes, ignore)
    pairs = _count_pairs(predicted, truth, ignore, classes)
    guessed, true, weights = pairs or (predicted, truth, None)
    return _count(guessed, true, weights, classes, ignore)


def count_scores(
    scores: torch.Tensor, truth: NDArray[Any], ignore: int | None = None
) -> NDArray[np.int64] | None:
    """`count` of the argmax over dimension 1, in one pass. None as for `_count_compiled`."""
    compiled = _kernels_for(scores.numel(), classes := scores.shape[1])
    if not (compiled and argmax.suits_a_kernel(scores)) or truth.size < classes**2:
        return None
    counts, labels = np.zeros((3, classes), np.int64), np.ravel(truth)
    is_valid = compiled.count_argmax(*argmax.as_bits(scores), labels, _label(ignore), counts)
    return counts if is_valid else None


def _count_compiled(
    predicted: NDArray[Any], truth: NDArray[Any], classes: int, ignore: int | None
) -> NDArray[np.int64] | None:
    """None if no kernel suits, and also for a bad label, which NumPy then names."""
    if not (compiled := _kernels_for(len(truth), classes)):
        return None
    counts = np.zeros((3, classes), np.int64)
    is_valid = compiled.count_labels(np.ravel(predicted), np.ravel(truth), _label(ignore), counts)
    return counts if is_valid else None


def _kernels_for(size: int, classes: int) -> Any:
    return choice.compiled_for(size) if (classes + 1) ** 2 <= MOST_PAIRS else None


def _label(ignore: int | None) -> int:
    return _NO_LABEL if ignore is None else ignore


def _run_starts(predicted: NDArray[Any], truth: NDArray[Any]) -> NDArray[Any] | None:
    """Where either label changes, if that is seldom, as it is in a segmentation."""
    step = max(1, len(truth) // 256) | 1
    probe = (truth[:-1:step] != truth[1::step]) | (predicted[:-1:step] != predicted[1::step])
    if probe.mean() > 0.03:
        return None
    changes = np.empty(len(truth), bool)
    changes[0] = True
    np.not_equal(truth[1:], truth[:-1], out=changes[1:])
    changes[1:] |= predicted[1:] != predicted[:-1]
    return np.flatnonzero(changes)


def _count_pairs(
    predicted: NDArray[Any], truth: NDArray[Any], ignore: int | None, classes: int
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]] | None:
    """Each pair of labels that occurs, and how often, in one histogram. None for a bad label."""
    low, high = min(ignore or 0, 0), max(ignore or 0, classes - 1)
    bins = (high - low + 1) * classes
    if bins > MOST_PAIRS:
        return None
    narrow = torch.int16 if bins * _LANES < 1 << 15 else torch.int32
    counts = np.zeros(bins, np.int64)
    for start in range(0, len(truth), _CHUNK):
        guess = _narrowed(predicted[start : start + _CHUNK], 0, classes - 1, narrow)
        codes = _narrowed(truth[start : start + _CHUNK], low, high, narrow)
        if guess is None or codes is None:
            return None
        if low:
            codes -= low
        torch.add(guess, codes, alpha=classes, out=codes)
        torch.add(_lanes(narrow)[: len(codes)], codes, alpha=_LANES, out=codes)
        counts += torch.bincount(codes, minlength=bins * _LANES).view(bins, _LANES).sum(1).numpy()
    (found,) = counts.nonzero()
    return found % classes, found // classes + low, counts[found]


def _narrowed(labels: NDArray[Any], low: int, high: int, dtype: torch.dtype) -> torch.Tensor | None:
    """A copy that later passes read a quarter of, unless a label is out of range."""
    tensor = torch.from_numpy(labels)
    least, most = tensor.aminmax()
    return tensor.to(dtype, copy=True) if low <= int(least) and int(most) <= high else None


@functools.cache
def _lanes(dtype: torch.dtype) -> torch.Tensor:
    """Gives neighbours their own counters, so that in a run no add waits for the one before."""
    return torch.from_numpy(np.tile(np.arange(_LANES), _CHUNK // _LANES)).to(dtype)


def _count(
    predicted: NDArray[Any],
    truth: NDArray[Any],
    weights: NDArray[Any] | None,
    classes: int,
    ignore: int | None,
) -> NDArray[np.int64]:
    predicted, truth = predicted.astype(np.int64, copy=False), truth.astype(np.int64, copy=False)
    guesses, guess_weights = predicted, weights
    if ignore is not None:
        predicted, truth, weights = _select(truth != ignore, predicted, truth, weights)
        guesses, guess_weights = _select(predicted != ignore, predicted, weights)
    check_labels("output", guesses, classes)
    check_labels("target", truth, classes)
    hits = _select(predicted == truth, truth, weights)
    counts = np.empty((3, classes), np.int64)
    for row, (labels, by) in enumerate((hits, (guesses, guess_weights), (truth, weights))):
        counts[row] = np.bincount(labels, by, classes)  # exact: a batch is far below 2^53
    return counts


def _select(mask: NDArray[Any], *arrays: Any) -> list[Any]:
    return [None if array is None else array[mask] for array in arrays]
