"""Surface distances on the CPU, at a cost set by the objects and not by the volume around them.

A distance transform answers for every voxel, when only the other surface's voxels are asked about.
Here one axis is transformed, and each asked voxel then looks along the other axes, nearest offset
first, until nothing further out could be closer. Those that are far off go to a k-d tree
or, if they are many, as in a prediction of noise, to the whole transform.
"""

import functools
import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalkit.metrics.faults import check_labels
from evalkit.metrics.kernels import choice

Mask = NDArray[np.bool_]
Box = tuple[slice, ...]

_REACH = 12  # how many voxels along each axis the direct search goes
_QUERY_COST = 30  # voxels of a whole transform that take as long as one far query of a k-d tree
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
                max(map(_quantile_95, both)),
                sum(side.sum() for side in both) / sum(map(len, both)),
            )
    return scores


def _quantile_95(values: NDArray[np.float64]) -> float:
    """`np.quantile` selects four times, and this once."""
    below, share = divmod(0.95 * (len(values) - 1), 1)
    top = np.partition(values, int(below))[int(below) :]
    return float(top[0] + share * (top[1:].min() - top[0]) if share else top[0])


def _bounds(labels: NDArray[Any]) -> Box | None:
    """The box around all that is not 0."""
    box: list[slice] = []
    mask = labels.view(np.uint8) if labels.itemsize == 1 else (labels != 0).view(np.uint8)
    for _ in range(mask.ndim):  # each step shrinks what the next one reads
        used = np.flatnonzero(mask.reshape(len(mask), -1).max(1))
        if not len(used):
            return None
        box.append(slice(used[0], used[-1] + 1))
        mask = np.asarray(mask[box[-1]].max(0))
    return tuple(box)


def _boxes(labels: NDArray[Any], classes: int, side: str) -> list[Box | None]:
    """The box around each class but 0. This holds the only pass over the whole volume."""
    outer = _bounds(labels)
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
        indices = _where_set(np.logical_xor(core, interior, out=interior)) + margin
        narrow = np.int32 if len(flat) < 2**31 else np.int64
        indices, self.points = indices.astype(narrow), np.empty((len(box), len(indices)), narrow)
        for row, step, start in zip(self.points, padded.strides, self.origin.tolist(), strict=True):
            np.floor_divide(indices, step, out=row)  # vectorised, as `unravel_index` is not
            indices -= row * step
            row += start - 1
        self.shape = np.array(padded.shape) - 2


def _where_set(mask: Mask) -> NDArray[np.int64]:
    if not (compiled := choice.compiled_for(len(mask))):
        return np.flatnonzero(mask)
    places = np.empty(np.count_nonzero(mask) + 1, np.int64)
    compiled.where_set(mask.view(np.uint8), places)
    return places[:-1]


@functools.lru_cache(maxsize=32)
def _offsets(spacing: tuple[float, ...]) -> tuple[NDArray[Any], NDArray[Any], float]:
    """Along all axes but the first, shortest first. With their squared lengths, and their reach."""
    reach = (_REACH * min(spacing)) ** 2
    offsets = np.array(list(itertools.product(range(-_REACH, _REACH + 1), repeat=len(spacing) - 1)))
    lengths = ((offsets * spacing[1:]) ** 2).sum(1)
    order = np.argsort(lengths)[: np.sum(lengths <= reach)]
    return offsets[order], lengths[order], reach


def _nearest(asked: _Surface, surface: _Surface, spacing: tuple[float, ...]) -> NDArray[np.float64]:
    """The distance from each voxel of `asked` to the nearest of `surface`."""
    offsets, lengths, reach = _offsets(spacing)
    corner = surface.origin - 2 * _REACH
    steps = np.full(surface.shape + 4 * _REACH, _FAR, np.uint8)
    strides = np.array(steps.strides)
    flat = steps.reshape(-1)
    flat[_flat(surface.points, strides) - strides @ corner] = 0
    _sweep(steps[_REACH:-_REACH].reshape(len(steps) - 2 * _REACH, -1))
    squares = (np.arange(256) * spacing[0]) ** 2
    squares[_REACH + 1 :] = math.inf

    local = asked.points - corner[:, None]
    close = (local >= _REACH) & (local < np.array(steps.shape)[:, None] - _REACH)
    active = np.flatnonzero(close.all(0))
    result = np.full(local.shape[1], math.inf)
    where = _flat(local, strides)[active] - _REACH * strides[1:].sum()
    shifts = (offsets + _REACH) @ strides[1:]
    result[active] = _search(flat, where, shifts, lengths, squares)
    far = np.flatnonzero(result > reach)
    np.sqrt(result, out=result)
    if len(far):
        result[far] = _far_off(asked.points[:, far], surface.points, spacing)
    return result


def _flat(points: NDArray[Any], strides: NDArray[Any]) -> NDArray[Any]:
    """`strides @ points`, for which NumPy has no fast loop in integers."""
    return functools.reduce(np.add, map(np.multiply, points, strides))


def _sweep(planes: NDArray[np.uint8]) -> None:
    if compiled := choice.compiled_for(planes.size):
        compiled.sweep(planes)
        return
    for turn in (planes[_REACH:], planes[:-_REACH][::-1]):
        for before, plane in itertools.pairwise(turn):
            np.minimum(plane, before + np.uint8(1), out=plane)


def _search(steps: Any, where: Any, shifts: Any, lengths: Any, squares: Any) -> NDArray[Any]:
    """For each place, the least squared distance that the rings of offsets around it find."""
    result = np.full(len(where), math.inf)
    if compiled := choice.compiled_for(len(steps)):
        compiled.search_rings(steps, where, shifts, lengths, squares, result)
        return result
    radii, starts = np.unique(lengths, return_index=True)
    active, best = np.arange(len(where)), result.copy()
    for number, (length, ring) in enumerate(zip(radii, np.split(shifts, starts[1:]), strict=True)):
        if number < 4 or number % 2:
            unsettled = np.flatnonzero(best > length)
            if len(unsettled) < 0.8 * len(best):
                result[active] = best
                active, where, best = active[unsettled], where[unsettled], best[unsettled]
            if not len(unsettled):
                break
        fewest = functools.reduce(np.minimum, (steps[it:].take(where) for it in ring.tolist()))
        np.minimum(best, (squares + length).take(fewest), out=best)
    result[active] = best
    return result


def _far_off(
    asked: NDArray[Any], surface: NDArray[Any], spacing: tuple[float, ...]
) -> NDArray[Any]:
    from scipy.ndimage import distance_transform_edt
    from scipy.spatial import KDTree

    corner = np.minimum(asked.min(1), surface.min(1))[:, None]
    shape = np.maximum(asked.max(1), surface.max(1)) - corner[:, 0] + 1
    if asked.shape[1] * _QUERY_COST < shape.prod():
        tree = KDTree(surface.T * spacing, leafsize=32, balanced_tree=False, compact_nodes=True)
        return tree.query(asked.T * spacing)[0]
    elsewhere = np.ones(shape, bool)
    elsewhere[tuple(surface - corner)] = False
    nearest = distance_transform_edt(elsewhere, spacing, False, return_indices=True)
    places = asked - corner
    flat = np.ravel_multi_index(tuple(places), shape)
    axes = zip(nearest, places, spacing, strict=True)
    return np.sqrt(sum(((it.take(flat) - own) * size) ** 2 for it, own, size in axes))
