"""Surface distances on the CPU, at a cost set by the objects and not by the volume around them.

A distance transform answers for every voxel, when only the other surface's voxels are asked about.
Here one axis is transformed, and each asked voxel then looks along the other axes, nearest offset
first, until nothing further out could be closer. The few that are far off go to a k-d tree.
"""

import functools
import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalkit.metrics.faults import check_labels

Mask = NDArray[np.bool_]
Box = tuple[slice, ...]

_REACH = 12  # how many voxels along each axis the direct search goes
_FAR = 127  # steps along the first axis that stand for "none within reach"


def distances(
    predicted: NDArray[Any], truth: NDArray[Any], classes: int, spacing: tuple[float, ...]
) -> NDArray[np.float64]:
    """(3, classes - 1): NaN where the truth lacks the class, infinity where it was missed."""
    scores = np.full((3, classes - 1), np.nan)
    guessed, true = _boxes(predicted, classes, "output"), _boxes(truth, classes, "target")
    for at, (first, second) in enumerate(zip(guessed, true, strict=True)):
        if second is not None and first is None:
            scores[:, at] = np.inf
        elif second is not None and first is not None:
            ours, theirs = _Surface(predicted, at + 1, first), _Surface(truth, at + 1, second)
            both = _nearest(ours, theirs, spacing), _nearest(theirs, ours, spacing)
            scores[:, at] = (
                max(side.max() for side in both),
                max(np.quantile(side, 0.95) for side in both),
                sum(side.sum() for side in both) / sum(map(len, both)),
            )
    return scores


def _bounds(mask: Mask) -> Box | None:
    box: list[slice] = []
    for _ in range(mask.ndim):  # each step shrinks what the next one reads
        used = np.flatnonzero(mask.reshape(len(mask), -1).any(1))
        if not len(used):
            return None
        box.append(slice(used[0], used[-1] + 1))
        mask = np.asarray(mask[box[-1]].any(0))
    return tuple(box)


def _boxes(labels: NDArray[Any], classes: int, side: str) -> list[Box | None]:
    """The box around each class but 0. This holds the only pass over the whole volume."""
    outer = _bounds(labels != 0)
    if outer is None:
        return [None] * (classes - 1)
    inside = labels[outer]
    check_labels(side, inside, classes)
    if classes == 2:
        return [outer]
    if classes <= 8:
        boxes = [_bounds(inside == label) for label in range(1, classes)]
    else:
        from scipy.ndimage import find_objects

        boxes = find_objects(inside, classes - 1)
    return [
        box
        and tuple(
            slice(o.start + b.start, o.start + b.stop) for o, b in zip(outer, box, strict=True)
        )
        for box in boxes
    ]


class _Surface:
    """The voxels of a class that share a face with anything else, or with the volume's edge."""

    def __init__(self, labels: NDArray[Any], label: int, box: Box) -> None:
        self.origin = np.array([part.start for part in box])
        padded = np.zeros([part.stop - part.start + 2 for part in box], bool)
        middle = (slice(1, -1),) * len(box)
        np.equal(labels[box], label, out=padded[middle])
        flat, margin = padded.reshape(-1), padded.strides[0]
        core = flat[margin:-margin]
        interior = core.copy()
        for step in padded.strides:
            interior &= flat[margin - step : len(flat) - margin - step]
            interior &= flat[margin + step : len(flat) - margin + step]
        indices = np.flatnonzero(core ^ interior) + margin
        self.points = np.stack(np.unravel_index(indices, padded.shape)) + self.origin[:, None] - 1
        self.shape = np.array(padded.shape) - 2


@functools.lru_cache(maxsize=32)
def _rings(spacing: tuple[float, ...]) -> tuple[list[tuple[float, NDArray[Any]]], float]:
    """Offsets along all axes but the first, grouped by squared length, and how far they reach."""
    reach = (_REACH * min(spacing)) ** 2
    rings: dict[float, list[tuple[int, ...]]] = {}
    for offset in itertools.product(range(-_REACH, _REACH + 1), repeat=len(spacing) - 1):
        length = sum((steps * size) ** 2 for steps, size in zip(offset, spacing[1:], strict=True))
        if length <= reach:
            rings.setdefault(length, []).append(offset)
    return [(length, np.array(rings[length])) for length in sorted(rings)], reach


def _nearest(asked: _Surface, surface: _Surface, spacing: tuple[float, ...]) -> NDArray[np.float64]:
    """The distance from each voxel of `asked` to the nearest of `surface`."""
    rings, reach = _rings(spacing)
    corner = surface.origin - 2 * _REACH
    steps = np.full(surface.shape + 4 * _REACH, _FAR, np.uint8)
    strides = np.array(steps.strides)
    flat = steps.reshape(-1)
    flat[strides @ (surface.points - corner[:, None])] = 0
    for planes in (steps[2 * _REACH : -_REACH], steps[_REACH : -2 * _REACH][::-1]):
        for before, plane in itertools.pairwise(planes):
            np.minimum(plane, before + np.uint8(1), out=plane)
    squares = (np.arange(256) * spacing[0]) ** 2
    squares[_REACH + 1 :] = math.inf

    local = asked.points - corner[:, None]
    close = (local >= _REACH) & (local < np.array(steps.shape)[:, None] - _REACH)
    active = np.flatnonzero(close.all(0))
    result = np.full(local.shape[1], math.inf)
    where, best = (strides @ local)[active] - _REACH * strides[1:].sum(), result[active]
    for number, (length, offsets) in enumerate(rings):
        if number < 4 or number % 2:
            unsettled = np.flatnonzero(best > length)
            if len(unsettled) < 0.8 * len(best):
                result[active] = best
                active, where, best = active[unsettled], where[unsettled], best[unsettled]
            if not len(unsettled):
                break
        shifts = ((offsets + _REACH) @ strides[1:]).tolist()
        fewest = functools.reduce(np.minimum, (flat[shift:].take(where) for shift in shifts))
        np.minimum(best, (squares + length).take(fewest), out=best)
    result[active] = best

    far = np.flatnonzero(result > reach)
    np.sqrt(result, out=result)
    if len(far):
        from scipy.spatial import KDTree

        tree = KDTree(
            surface.points.T * spacing, leafsize=32, balanced_tree=False, compact_nodes=True
        )
        result[far] = tree.query(asked.points[:, far].T * spacing)[0]
    return result
