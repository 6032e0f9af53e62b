"""From outputs and targets to labels. Types and shapes decide how they are read."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from evalkit.base.errors import InputError
from evalkit.metrics.faults import NAN_LABEL, first_where, not_binary
from evalkit.metrics.kernels import argmax, choice
from evalkit.metrics.kernels.counts_numpy import MOST_PAIRS
from evalkit.metrics.labels import masks
from evalkit.metrics.labels.spacing import of_the_affine

_READY = frozenset({torch.float32, torch.int64})
_LABELS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})


def as_tensor(value: Any, what: str) -> torch.Tensor:
    plain = type(value) is torch.Tensor and not (value.requires_grad or value.is_sparse)
    if plain and value.dtype in _READY:
        return value
    if isinstance(value, torch.Tensor):
        value = value if type(value) is torch.Tensor else value.as_subclass(torch.Tensor)
        tensor = value.detach() if value.requires_grad else value
    else:
        tensor = _from_numpy(value, what)
    if tensor.is_complex():
        raise InputError(f"{what} holds complex numbers. Pass .abs() or .real of it.")
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64):  # few operations take these
        return tensor.long()
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def _from_numpy(value: Any, what: str) -> torch.Tensor:
    try:
        array = np.asarray(value)
        strided = all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
        if not (strided and array.flags.writeable and array.dtype.isnative):
            array = array.astype(array.dtype.newbyteorder("="))
        return torch.from_numpy(array)
    except (TypeError, ValueError, RuntimeError, ZeroDivisionError):
        raise InputError(
            f"{what} must be a tensor or a NumPy array of numbers, not a "
            f"{type(value).__name__}. Pick the tensor out with Apply(fn, metric)."
        ) from None


def as_pair(given: Any, truth: Any) -> tuple[torch.Tensor, torch.Tensor]:
    output, target = as_tensor(given, "The output"), as_tensor(truth, "The target")
    if target.device != output.device:
        target = target.to(output.device, non_blocking=output.is_cuda)
    return output, target


def as_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """A view, unless the floats are narrower than NumPy is quick with."""
    narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if narrow else tensor).numpy()


def without_channel(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor | None:
    """`tensor` in `shape`, if it has that shape but for a channel dimension of 1."""
    if tensor.shape == shape:
        return tensor
    return tensor.squeeze(1) if tensor.shape == (*shape[:1], 1, *shape[1:]) else None


def label_pair(
    output: torch.Tensor, target: torch.Tensor, classes: int, threshold: float | None
) -> tuple[Any, Any]:
    """The predicted and the true labels, in one shape and in integer types.

    They are NumPy arrays on the CPU path, and tensors on the other.
    """
    if not choice.uses_numpy(output):
        return _label_tensors(output, target, classes, threshold)
    if output.dtype is torch.float32 and target.dtype is torch.int64 and threshold is None:
        scores, labels = output.numpy(), target.numpy()
        if labels.ndim == 1 and scores.shape == (len(labels), classes):
            return argmax.of_array(scores), labels  # a classifier's batch, where each call shows
    predicted, truth = _label_tensors(output, target, classes, threshold)
    return predicted.numpy(), truth.numpy()


def are_large_scores(output: torch.Tensor, target: torch.Tensor, classes: int) -> bool:
    """Whether they are (N, classes, ...) floats and integer labels that one kernel may count."""
    if (classes + 1) ** 2 > MOST_PAIRS or output.numel() < choice.WORTH_COMPILING:
        return False
    if output.shape[1:2] != (classes,):
        return False
    labels = without_channel(target, (len(output), *output.shape[2:]))
    is_plain = labels is not None and target.shape[1:2] != (classes,)  # or it may be one-hot
    return is_plain and output.is_floating_point() and target.dtype in _LABELS


@dataclass(frozen=True)
class ToLabels:
    """Scores as labels, on their device. It is a label metric's `shrink`."""

    classes: int
    threshold: float | None

    def __call__(self, output: Any, target: Any, *rest: Any) -> tuple[Any, ...]:
        # The labels are a plain tensor, so a MetaTensor's spacing must be the target's too.
        has_spacing = [of_the_affine(it, blank=False) is not None for it in (output, target)]
        is_plain = type(output) in (torch.Tensor, type(target)) and has_spacing != [True, False]
        if is_plain and output.is_floating_point():
            pair = as_tensor(output, "The output"), as_tensor(target, "The target")
            if not masks.have_the_shape(*pair, self.classes):
                output = _from_scores(*pair, self.classes, self.threshold)
                if masks.have_the_shape(output, pair[1], self.classes):
                    output = output.unsqueeze(1)  # which says that they are labels
        return output, target, *rest


def _label_tensors(
    output: torch.Tensor, target: torch.Tensor, classes: int, threshold: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    if output.is_floating_point():
        predicted = _from_scores(output, target, classes, threshold)
    elif output.ndim == target.ndim + 1 and output.ndim > 1 and output.shape[1] == 1:
        predicted = output.squeeze(1)
    else:
        predicted = output
    truth = without_channel(target, predicted.shape)
    if truth is None and target.shape[1:2] == (classes,):
        labels = without_channel(predicted, _without_classes(target))
        if labels is not None:
            predicted, truth = labels, masks.labels_of(target, "target")
    if truth is None and output.shape[1:2] == (classes,) and not output.is_floating_point():
        truth = without_channel(target, _without_classes(output))
        if truth is not None:
            predicted = masks.labels_of(output, "output")
    if truth is None or not predicted.ndim:
        raise InputError(
            f"The shapes differ: the output is {tuple(output.shape)} ({output.dtype}) and the "
            f"target is {tuple(target.shape)}. Give each as (N, ...) labels or as (N, classes, "
            "...) masks. The output may also be (N, classes, ...) scores."
        )
    return integers(predicted), integers(truth)


def _without_classes(channels: torch.Tensor) -> tuple[int, ...]:
    return len(channels), *channels.shape[2:]


def _from_scores(
    scores: torch.Tensor, target: torch.Tensor, classes: int, threshold: float | None
) -> torch.Tensor:
    one_channel = scores.ndim > 1 and scores.shape[1] == 1 and classes > 1
    if threshold is not None and classes > 2:
        raise InputError(
            f"With {classes} classes, threshold makes a mask of each channel of scores, so the "
            f"output must be (N, {classes}, ...) and the target 0s and 1s of that shape. They are "
            f"{tuple(scores.shape)} and {tuple(target.shape)}{_stray_in(target)}."
        )
    if threshold is not None and (one_channel or without_channel(target, scores.shape) is not None):
        scores = scores.squeeze(1) if one_channel and scores.shape != target.shape else scores
        wide = scores if scores.element_size() >= 4 else scores.float()
        return torch.where(scores.isnan(), NAN_LABEL, (wide > threshold).int())
    if threshold is not None and scores.shape[1:2] == (2,):
        raise InputError(
            "The output has a score for each of two classes, and threshold is for one. Pass class "
            "1's alone, as in output.softmax(1)[:, 1], or leave threshold out to take the higher."
        )
    if classes == 2 and (
        one_channel or (scores.shape == target.shape and scores.shape[1:2] != (2,))
    ):
        raise InputError(
            "The output is a single channel of scores, which could be logits or probabilities. "
            "Say where class 1 begins: threshold=0.0 for logits, threshold=0.5 for probabilities."
        )
    if scores.ndim < 2 or scores.shape[1] != classes:
        raise InputError(
            f"Floating outputs are scores with the {classes} classes on dimension 1, but the "
            f"output's shape is {tuple(scores.shape)}. If the classes come last, use "
            ".movedim(-1, 1). If it holds labels, use .long()."
        )
    if choice.uses_numpy(scores):
        return torch.from_numpy(argmax.of_tensor(scores))
    return argmax.on_a_device(scores)


def _stray_in(target: torch.Tensor) -> str:
    stray = first_where(target, not_binary(target)).item()
    return f", and the target holds {stray:.12g}" if stray else ""


def integers(labels: torch.Tensor) -> torch.Tensor:
    if labels.dtype == torch.bool:
        raw = labels.view(torch.uint8)  # in a mask from Pillow, True is the byte 255
        is_plain = choice.uses_numpy(raw) and raw.numpy().max(initial=0) <= 1
        return raw if is_plain else labels.to(torch.uint8)
    if not labels.is_floating_point():
        return labels
    whole = labels.int()
    return whole.masked_fill_(whole != labels, NAN_LABEL)
