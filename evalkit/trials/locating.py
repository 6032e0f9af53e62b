"""Finds a sample's own array inside its batch's, however that is padded, ordered or flattened."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_PROBES, _CANDIDATES = 16, 8


def gaps(first: Any, second: Any) -> Array:
    """For each element. Two NaNs are equal, and values that are no numbers are 0 or 1 apart."""
    differ = np.asarray((first != second) & ((first == first) | (second == second)))
    if np.result_type(first).kind not in "fc" or np.result_type(second).kind not in "fc":
        return differ.astype(np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.where(differ, np.nan_to_num(np.abs(first - second), nan=np.inf), 0)


def least_gap(part: Array, whole: Array) -> float:
    """Between `part` and the block of `whole` that is most like it, at their furthest element."""
    if not part.size:
        return 0.0
    if part.ndim != whole.ndim:  # as after squeeze()
        return min((least_gap(it, whole) for it in _with_axes(part, whole.ndim)), default=math.inf)
    part, whole = np.atleast_1d(part, whole)
    if any(own > size for own, size in zip(part.shape, whole.shape, strict=True)):
        return math.inf
    blocks = np.lib.stride_tricks.sliding_window_view(whole, part.shape)
    # A few elements rule out nearly all places, and the rest are compared in full.
    probes = np.unique(np.linspace(0, part.size - 1, _PROBES).astype(int))
    rough = np.zeros(blocks.shape[: part.ndim])
    for at in zip(*np.unravel_index(probes, part.shape), strict=True):
        rough = np.maximum(rough, gaps(blocks[(..., *at)], part[at]))
    least = math.inf
    for tried, place in enumerate(np.argsort(rough, axis=None, kind="stable")):
        if rough.flat[place] >= least or (tried >= _CANDIDATES and rough.flat[place]):
            break
        block = blocks[np.unravel_index(place, rough.shape)]
        least = min(least, float(gaps(block, part).max()))
    return least


def _with_axes(part: Array, ndim: int) -> list[Array]:
    """Each way to give it that many axes, by adding or dropping those of length 1."""
    if part.ndim > ndim:
        return [part.squeeze(at) for at, size in enumerate(part.shape) if size == 1]
    return [np.expand_dims(part, at) for at in range(part.ndim + 1)]
