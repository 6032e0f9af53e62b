"""The loops that numba compiles. Each has a NumPy twin, and takes C-contiguous arrays.

Indices are unsigned, which spares numba its check for negative ones.
"""

from typing import Any

import numpy as np
from numpy import uint64

from evalkit.metrics.kernels.compiled_labels import argmax, count_argmax, count_labels
from evalkit.metrics.kernels.jit import kernel

__all__ = ["argmax", "count_argmax", "count_labels"]  # as well as the kernels below


@kernel
def split_by_label(scores: Any, labels: Any, both: Any) -> int:
    """Negatives fill `both` from the front, and positives from the back. Gives how many negatives
    there are, or -1 for a NaN or a bad label. It has no branch, as labels cannot be predicted."""
    front, back, bad = 0, len(scores) - 1, False
    for at in range(len(scores)):
        score, label = scores[at], labels[at]
        bad |= (score != score) | ((label != 0) & (label != 1))
        both[uint64(front)] = both[uint64(back)] = score
        front, back = front + (label == 0), back - (label != 0)
    return -1 if bad else front


@kernel
def radix_sort(bits: Any, keys: Any) -> None:
    """Fills `keys` with the sorted keys of float32 `bits`, which it uses up. 11 bits at a time."""
    starts = np.zeros((3, 2048), np.int64)
    for at in range(len(bits)):
        bits[at] = -(bits[at] & 0x7FFFFFFF) if bits[at] < 0 else bits[at]
        for digit in range(3):
            starts[digit, uint64((bits[at] + 2**31) >> (11 * digit) & 2047)] += 1
    for digit in range(3):
        source, target = (keys, bits) if digit == 1 else (bits, keys)
        places = np.cumsum(starts[digit]) - starts[digit]
        for key in source:
            bucket = uint64((key + 2**31) >> (11 * digit) & 2047)
            target[uint64(places[bucket])] = key
            places[bucket] += 1


@kernel
def first_of_each_row(scores: Any, grades: Any, first: Any) -> None:
    """The columns with the highest scores, in order. Of equal ones the lower grade comes first."""
    depth = first.shape[1]
    for row in range(len(scores)):
        own, marks, best = scores[row], grades[row], first[row]
        least = own[0]
        for column in range(len(own)):
            score, at = own[column], min(column, depth)
            if at == depth and score < least:
                continue
            while at and (score, -marks[column]) > (own[best[at - 1]], -marks[best[at - 1]]):
                if at < depth:
                    best[at] = best[at - 1]
                at -= 1
            if at < depth:
                best[at] = column
            least = own[best[min(column, depth - 1)]]


@kernel
def where_set(mask: Any, places: Any) -> None:
    """`np.flatnonzero` of few ones among many zeros, which it skips 8 at a time.

    `places` has a spare last item, so that no branch depends on a single byte.
    """
    words, found = mask[: len(mask) // 8 * 8].view(np.uint64), 0
    for word in range(len(words) + 1):
        if word == len(words) or words[word]:
            for at in range(8 * word, min(8 * word + 8, len(mask))):
                places[uint64(found)] = at
                found += mask[uint64(at)]


@kernel
def sweep(steps: Any) -> None:
    """Down and up the rows, none is left more than 1 above its neighbour."""
    for turn in range(2 * len(steps) - 2):
        is_down = turn < len(steps) - 1
        at = turn + 1 if is_down else 2 * len(steps) - 3 - turn
        row, before = steps[at], steps[at - 1 if is_down else at + 1]
        for column in range(len(row)):
            row[column] = min(row[column], np.uint8(before[column] + 1))


@kernel
def pairs_below(first: Any, second: Any) -> int:
    """Of two sorted arrays: in how many pairs the item of `first` is the smaller."""
    ours = theirs = total = 0
    while ours < len(first) and theirs < len(second):
        is_smaller = first[uint64(ours)] < second[uint64(theirs)]
        total += is_smaller * (len(second) - theirs)
        ours, theirs = ours + is_smaller, theirs + (not is_smaller)
    return total


@kernel
def search_rings(
    steps: Any, where: Any, shifts: Any, lengths: Any, squares: Any, best: Any
) -> None:
    """For each place, the least `squares[steps[place + shift]] + length`. Lengths ascend."""
    for at in range(len(where)):
        place, least = where[at], np.inf
        for offset in range(len(shifts)):
            if lengths[offset] >= least:
                break
            least = min(least, squares[steps[uint64(place + shifts[offset])]] + lengths[offset])
        best[at] = least


# The first call starts numba's runtime. Workers that are forked afterwards need not.
pairs_below(np.zeros(1, np.int32), np.zeros(1, np.int32))
