"""The class with the highest score. A NaN score gives `NAN_LABEL`."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from evalkit.metrics.faults import NAN_LABEL
from evalkit.metrics.kernels import choice

PIECE = 1 << 22  # labels at a time on a device, which bounds the temporaries
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def of_tensor(scores: torch.Tensor) -> NDArray[Any]:
    """Over dimension 1, on the CPU. The scores are read once, in their own type."""
    if not (suits_a_kernel(scores) and (compiled := choice.compiled_for(scores.numel()))):
        return of_array((scores.float() if scores.element_size() < 4 else scores).numpy())
    bits, *limits = as_bits(scores)
    labels = np.empty((len(bits), bits.shape[2]), np.int32)
    compiled.argmax(bits, *limits, labels)
    return labels.reshape(len(scores), *scores.shape[2:])


def suits_a_kernel(scores: torch.Tensor) -> bool:
    if scores.movedim(1, -1).is_contiguous():
        # NumPy's own is as quick as reading, for long rows of floats that it has instructions for.
        return scores.element_size() < 4 or scores.shape[1] < 64
    return scores.is_contiguous()


def as_bits(scores: torch.Tensor) -> tuple[NDArray[Any], Any, Any]:
    """A view shaped (cases, classes, n), the mask of a magnitude's bits, and those of infinity.

    If the classes come last in memory, each position is a case.
    """
    kind, rows = _BITS[scores.element_size()], scores.movedim(1, -1)
    planes = rows.flatten(0, -2)[..., None] if rows.is_contiguous() else scores.flatten(2)
    infinity = scores.new_full((), math.inf).view(kind).numpy()[()]
    return planes.view(kind).numpy(), infinity.dtype.type(torch.iinfo(kind).max), infinity


def on_a_device(scores: torch.Tensor) -> torch.Tensor:
    """A large volume goes in pieces, as `max` needs three times the memory of its labels."""
    pieces = -(-scores.numel() // (scores.shape[1] * PIECE)) if scores.ndim > 2 else 1
    if pieces <= 1:
        best, labels = scores.max(1)
        return labels.masked_fill_(best.isnan(), NAN_LABEL)
    labels = torch.empty_like(scores[:, 0], dtype=torch.int32)
    for part, out in zip(scores.chunk(pieces, 2), labels.chunk(pieces, 1), strict=True):
        best, found = part.max(1)
        out.copy_(found.masked_fill_(best.isnan(), NAN_LABEL))
    return labels


def of_array(scores: NDArray[Any]) -> NDArray[Any]:
    if scores.ndim == 2:
        labels = scores.argmax(1)  # NaN counts as the largest
        best = scores[np.arange(len(labels)), labels]
    elif scores.strides[1] == scores.itemsize or scores.shape[1] > 127:
        labels = scores.argmax(1)
        best = np.take_along_axis(scores, labels[:, None], 1)[:, 0]
    else:  # a plane at a time, which NumPy vectorises and its own argmax does not
        best, labels = scores[:, 0].copy(), np.zeros(scores[:, 0].shape, np.int8)
        for label in range(1, scores.shape[1]):
            wins = (scores[:, label] > best).view(np.int8)
            np.maximum(labels, np.multiply(wins, label, out=wins), out=labels)
            np.maximum(best, scores[:, label], out=best)
    if best.size and math.isnan(largest(best)):
        return np.where(np.isnan(best), np.int64(NAN_LABEL), labels)
    return labels


def largest(values: NDArray[Any]) -> Any:
    """`values.max()`, in a third of the time for a small array."""
    return values.item(values.argmax())
