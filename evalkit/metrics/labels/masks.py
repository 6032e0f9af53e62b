"""Data with a channel for each class: one-hot, multi-hot or overlapping masks."""

import torch

from evalkit.base.errors import InputError
from evalkit.metrics.faults import NAN_LABEL, first_where, label_error, not_binary

Pair = tuple[torch.Tensor, torch.Tensor]


def have_the_shape(output: torch.Tensor, target: torch.Tensor, classes: int) -> bool:
    """Label maps with an axis of that length have it too."""
    shape = output.shape
    return shape == target.shape and len(shape) > 1 and classes in (shape[1], shape[-1])


def as_masks(
    output: torch.Tensor, target: torch.Tensor, threshold: float | None, ignored: int | None
) -> Pair | None:
    """The output as booleans, and the target. None unless both hold only 0s and 1s."""
    if not _is_binary(target, ignored):
        return None
    if output.is_floating_point() and threshold is not None:
        if output.isnan().any():
            raise label_error("output", NAN_LABEL, 2)
        return (output if output.element_size() >= 4 else output.float()) > threshold, target
    return (output != 0, target) if _is_binary(output, None) else None


def _is_binary(values: torch.Tensor, ignored: int | None) -> bool:
    if values.dtype == torch.bool:
        return True
    is_known = (values == 0) | (values == 1)
    if ignored is not None:
        is_known |= is_label(values, ignored)
    return bool(is_known.all())


def is_label(values: torch.Tensor, label: int) -> torch.Tensor:
    """In a narrow type, torch would wrap the label around."""
    return (values if values.is_floating_point() else values.long()) == label


def counts(found: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """For each case and class, its hits, how often it was found and how often true: (N, 3, C)."""
    flat = (it.reshape(*it.shape[:2], -1) for it in (found & truth, found, truth))
    return torch.stack([it.count_nonzero(2) for it in flat], 1)


def labels_of(channels: torch.Tensor, side: str) -> torch.Tensor:
    """The labels of one-hot data, whose classes are on dimension 1."""
    is_set = channels != 0
    if not (_is_binary(channels, None) and (is_set.sum(1) == 1).all()):
        stray = first_where(channels, not_binary(channels)).item()
        found = f"holds {stray:.12g}" if stray else "has no class or several in some places"
        raise InputError(
            f"The {side} has a channel for each class, but is not one-hot: it {found}. For "
            "several labels or overlapping masks, give the output and the target as 0s and 1s of "
            "one shape, or pass threshold= for an output of scores: 0.0 for logits, 0.5 for "
            "probabilities. For soft labels, take .argmax(1)."
        )
    return is_set.to(torch.uint8).max(1).indices
