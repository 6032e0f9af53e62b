"""The tensors that a model is given, and how much of them is padding.

Nothing here makes the host wait for a device.
"""

import itertools
from typing import Any, NamedTuple

import torch

from evalkit.batches.walking import Path, leaves

_SHORTEST = 8  # steps, for padding to be told without a mask or lengths


class Padded(NamedTuple):
    lengths: torch.Tensor  # of each sequence
    width: int  # that they are padded to
    is_declared: bool  # by a mask or by lengths, so that the model can leave it out
    on_the_left: torch.Tensor | None = None  # of one bool


def named_tensors(value: Any) -> list[tuple[Path, torch.Tensor]]:
    """The tensors among the first few leaves of a nest of containers."""
    first = itertools.islice(leaves(value, width=12), 64)
    return [(path, leaf) for path, leaf in first if isinstance(leaf, torch.Tensor)]


def first_tensors(value: Any) -> list[torch.Tensor]:
    return [tensor for _, tensor in named_tensors(value)]


def is_a_cache(value: Any) -> bool:
    """A decoder's keys and values, which are its state and no result."""
    return "Cache" in type(value).__name__


def padded_lengths(tensors: list[tuple[Path, torch.Tensor]]) -> Padded | None:
    tensors = [(path or (0,), it) for path, it in tensors if it.layout == torch.strided]
    named = [(str(path[-1]).lower(), it) for path, it in tensors]
    named = [(name, it.detach()) for name, it in named if not it.is_nested and it.numel()]
    sequences = [it for name, it in named if it.ndim >= 2 and "mask" not in name]
    if not sequences:
        return None
    shapes, first = {it.shape[:2] for it in sequences}, sequences[0]
    masks = [
        (name, it)
        for name, it in named
        if it.shape in shapes and ("mask" in name or (it.dtype == torch.bool and it is not first))
    ]
    if masks:
        return _of_a_mask(*min(masks, key=lambda it: ("decoder" in it[0], "pad" not in it[0])))
    for name, other in named:
        is_a_count = other.shape == first.shape[:1] and not other.is_floating_point()
        if is_a_count and other.is_cpu and ("len" in name or name.isdigit()) and other.min() > 0:
            if (longest := int(other.max())) in first.shape[1:]:
                return Padded(other.clone(), longest, True)
            if "len" in name and longest < first.size(1):
                return Padded(other.clone(), first.size(1), True)
    if first.size(1) < _SHORTEST or first is not named[0][1]:
        return None
    if first.ndim == 2 and first.dtype in (torch.int64, torch.int32):
        return Padded(_without_runs(first == first[:, -1].mode().values), first.size(1), False)
    if first.ndim <= 3 and first.is_floating_point() and first.is_cpu and _ends_in_zeros(first):
        is_zero = first == 0 if first.ndim == 2 else ~first.any(2)
        return Padded(_without_runs(is_zero), first.size(1), False)
    return None


def _of_a_mask(name: str, mask: torch.Tensor) -> Padded:
    """It marks the real steps or the others, with ones or with minus infinity."""
    rows, width = mask.shape
    marked = mask != 0
    counts = marked.sum(1)
    marks_padding = (mask.min() < 0) | (counts.min() == 0)  # no sequence is empty
    if "pad" in name:
        marks_padding |= counts.max() < width
    real = marked ^ marks_padding
    lengths = real.sum(1)
    on_the_right = (real.cumprod(1).sum(1) == lengths).all()
    on_the_left = (real.flip(1).cumprod(1).sum(1) == lengths).all()
    is_padding = on_the_right | on_the_left  # and not a choice of tokens to predict
    if rows == width > 1:  # a causal mask lets each row see one step more
        is_padding &= (lengths != torch.arange(1, width + 1, device=mask.device)).any()
    return Padded(torch.where(is_padding, lengths, width), width, True, ~on_the_right & is_padding)


def _ends_in_zeros(steps: torch.Tensor) -> bool:
    """A quick first look."""
    return not steps[:, -2:].flatten(1).any(1).all()


def _without_runs(is_fill: torch.Tensor) -> torch.Tensor:
    """A last value is padding only if it comes in runs, and hardly anywhere else."""
    width = is_fill.size(1)
    pads = is_fill.flip(1).cumprod(1).sum(1) % width  # no row is all padding
    elsewhere = is_fill[:, 1:].sum() - pads.sum()  # the first may be a start token of that id
    return width - pads * ((pads.max() > 1) & (10 * elsewhere <= pads.sum()))
