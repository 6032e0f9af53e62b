"""The built-in metrics' arithmetic.

Labels on the CPU become NumPy arrays. Others stay tensors, and only surface distances make the host
wait for the device.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from evalkit.metrics.faults import LabelFaults
from evalkit.metrics.kernels import choice, counts_numpy, counts_torch, surface_numpy, surface_torch


def class_counts(
    predicted: Any, truth: Any, classes: int, faults: LabelFaults, ignore: int | None = None
) -> Any:
    """For each class, its hits, how often it was predicted and how often true: (3, classes)."""
    if isinstance(truth, np.ndarray):
        return counts_numpy.count(predicted, truth, classes, ignore)
    flat = predicted.reshape(1, -1), truth.reshape(1, -1)
    return counts_torch.count(*flat, classes, faults, ignore)[0]


def case_counts(predicted: Any, truth: Any, classes: int, faults: LabelFaults) -> torch.Tensor:
    """`class_counts` of each case: (cases, 3, classes)."""
    if isinstance(truth, np.ndarray):
        cases = zip(predicted, truth, strict=True)
        return torch.from_numpy(np.stack([counts_numpy.count(*case, classes) for case in cases]))
    flat = predicted.reshape(len(truth), -1), truth.reshape(len(truth), -1)
    return counts_torch.count(*flat, classes, faults)


def class_counts_of_scores(scores: torch.Tensor, target: torch.Tensor, ignore: int | None) -> Any:
    """`class_counts` with the argmax in the same pass, or None where that cannot be done."""
    return (
        counts_numpy.count_scores(scores, target.numpy(), ignore)
        if choice.uses_numpy(scores)
        else None
    )


def case_counts_of_scores(scores: torch.Tensor, target: torch.Tensor) -> torch.Tensor | None:
    cases = []
    for case in zip(scores.split(1), target, strict=True):
        if (counts := class_counts_of_scores(*case, None)) is None:
            return None
        cases.append(counts)
    return torch.from_numpy(np.stack(cases))


def surface_distances(
    predicted: Any, truth: Any, classes: int, spacing: tuple[float, ...], faults: LabelFaults
) -> torch.Tensor:
    """Hausdorff, hd95 and the mean distance, of each class but 0: (3, cases, classes - 1)."""
    if isinstance(truth, np.ndarray):
        pairs = zip(predicted, truth, strict=True)
        cases = [surface_numpy.distances(*pair, classes, spacing) for pair in pairs]
        return torch.from_numpy(np.stack(cases, 1))
    faults.note(predicted, truth)
    return surface_torch.distances(predicted, truth, classes, spacing)


def sorted_keys(scores: NDArray[Any], job: int = 0) -> NDArray[Any]:
    """Keys that compare as scores of one type do. Floats become integers, which search faster.

    It uses `scores` up, which must be contiguous. `job` is the size of the whole job, if this is
    one of its many parts.
    """
    if scores.dtype == np.float32 and (compiled := choice.compiled_for(max(job, len(scores)))):
        keys = np.empty(len(scores), np.int32)
        compiled.radix_sort(scores.view(np.int32), keys)
        return keys
    scores.sort()
    if scores.dtype.kind != "f":
        return scores
    bits = scores.view(f"i{scores.itemsize}")  # a sign and a magnitude
    return np.subtract(np.iinfo(bits.dtype).min, bits, out=bits, where=bits < 0)
