"""The compiled loops for class labels: the argmax, the range check and the count.

Scores come as their bits, a sign and a magnitude, so that one kernel serves fp16 and bf16 too.
Each `count_*` fills `counts` as `counts_numpy.count` would, or gives False for a bad value.
"""

from typing import Any

import numpy as np
from numpy import uint64

from evalkit.metrics.faults import NAN_LABEL
from evalkit.metrics.kernels.jit import kernel, part

_TILE = 2048  # elements that stay in the first cache
_PLANES = 4  # read side by side, which keeps more of memory busy, and stores the best less often
_LANES = 4  # neighbours use different counters, so that in a run no add waits for the one before


@part
def _no_pairs(classes: int) -> Any:
    """By truth, prediction and lane. A prediction that is ignored goes to a last column."""
    return np.zeros((classes, classes + 1, _LANES), np.int64)


@part
def _add_pairs(predicted: Any, truth: Any, ignore: int, pairs: Any) -> bool:
    flat, classes, skipped = pairs.reshape(-1), uint64(len(pairs)), uint64(ignore)
    length, unusual = uint64(len(truth)), min(classes, skipped)
    for group in range((length + uint64(_LANES - 1)) // uint64(_LANES)):
        for lane in range(_LANES):  # the compiler unrolls it
            at = uint64(group) * uint64(_LANES) + uint64(lane)
            if at >= length:
                break
            guess, label = uint64(predicted[at]), uint64(truth[at])  # negatives look huge
            if max(guess, label) >= unusual:
                if label == skipped:
                    continue
                if label >= classes or (guess >= classes and guess != skipped):
                    return False
                guess = classes if guess == skipped else guess
            flat[(label * (classes + uint64(1)) + guess) * uint64(_LANES) + uint64(lane)] += 1
    return True


@part
def _sum_up(pairs: Any, counts: Any) -> None:
    for label in range(len(pairs)):
        for guess in range(len(pairs) + 1):
            for times in pairs[label, guess]:
                counts[0, label] += times * (guess == label)
                counts[2, label] += times
                if guess < len(pairs):
                    counts[1, guess] += times


@part
def _argmax_of_tile(planes: Any, start: int, magnitude: Any, infinity: Any, winners: Any) -> None:
    """Over the rows of (classes, n), from the column `start`. A tie goes to the lower class."""
    bits, last = planes.dtype.type, len(planes) - 1
    best, largest = np.full(len(winners), bits(-magnitude)), np.zeros(len(winners), planes.dtype)
    winners[:] = 0
    for first in range(0, len(planes), _PLANES):
        for at in range(len(winners)):
            top, widest, winner = best[at], largest[at], winners[at]
            for step in range(_PLANES):  # the compiler unrolls it
                label = min(first + step, last)  # a repeat of the last ties, and so never wins
                value = planes[label, uint64(start + at)]
                size = bits(value & magnitude)
                key = bits(-size) if value < 0 else size
                winner = np.int32(label) if key > top else winner
                top, widest = max(key, top), max(size, widest)
            best[at], largest[at], winners[at] = top, widest, winner
    for at in range(len(winners)):
        winners[at] = NAN_LABEL if largest[at] > infinity else winners[at]


@part
def _argmax_of_rows(rows: Any, magnitude: Any, infinity: Any, winners: Any) -> None:
    bits = rows.dtype.type
    for at in range(len(rows)):
        row, best, largest = rows[at], bits(-magnitude), bits(0)
        for column in range(len(row)):
            size = bits(row[column] & magnitude)
            best = max(best, bits(-size) if row[column] < 0 else size)
            largest = max(largest, size)
        label = 0
        while (row[label] & magnitude) != abs(best) or (
            best != 0 and (row[label] < 0) != (best < 0)
        ):
            label += 1
        winners[at] = NAN_LABEL if largest > infinity else label


@kernel
def argmax(bits: Any, magnitude: Any, infinity: Any, labels: Any) -> None:
    """Over dimension 1 of (cases, classes, n), into (cases, n)."""
    if bits.shape[2] == 1:
        _argmax_of_rows(bits.reshape(bits.shape[:2]), magnitude, infinity, labels.reshape(-1))
        return
    for case in range(len(bits)):
        for start in range(0, bits.shape[2], _TILE):
            winners = labels[case, start : start + _TILE]
            _argmax_of_tile(bits[case], start, magnitude, infinity, winners)


@kernel
def count_labels(predicted: Any, truth: Any, ignore: int, counts: Any) -> bool:
    pairs = _no_pairs(counts.shape[1])
    is_valid = _add_pairs(predicted, truth, ignore, pairs)
    _sum_up(pairs, counts)
    return is_valid


@kernel
def count_argmax(
    bits: Any, magnitude: Any, infinity: Any, truth: Any, ignore: int, counts: Any
) -> bool:
    """`argmax` and `count_labels` in one pass. The labels never leave the first cache."""
    pairs, tile = _no_pairs(counts.shape[1]), np.empty(_TILE, np.int32)
    done, width = 0, bits.shape[2]
    while done < len(truth):
        case, start = divmod(done, width)
        winners = tile[: min(_TILE, (len(truth) - done) if width == 1 else width - start)]
        if width == 1:
            rows = bits.reshape(bits.shape[:2])[done : done + _TILE]
            _argmax_of_rows(rows, magnitude, infinity, winners)
        else:
            _argmax_of_tile(bits[case], start, magnitude, infinity, winners)
        if not _add_pairs(winners, truth[done : done + len(winners)], ignore, pairs):
            return False
        done += len(winners)
    _sum_up(pairs, counts)
    return True
