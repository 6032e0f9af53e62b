"""The tensors that a model is given, and how much of them is padding."""

import itertools
from typing import Any

import torch

from evalkit.batches.walking import Path, leaves


def named_tensors(value: Any) -> list[tuple[Path, torch.Tensor]]:
    """The tensors among the first few leaves of a nest of containers."""
    first = itertools.islice(leaves(value, width=12), 64)
    return [(path, leaf) for path, leaf in first if isinstance(leaf, torch.Tensor)]


def first_tensors(value: Any) -> list[torch.Tensor]:
    return [tensor for _, tensor in named_tensors(value)]


def padded_lengths(tensors: list[tuple[Path, torch.Tensor]]) -> tuple[torch.Tensor, int] | None:
    """Each sequence's length, and the length that they are padded to."""
    tensors = [(path or (0,), it) for path, it in tensors if it.layout == torch.strided]
    named = [(str(path[-1]).lower(), it) for path, it in tensors]
    named = [(name, it.detach()) for name, it in named if not it.is_nested and it.numel()]
    for name, mask in named:
        if "mask" in name and mask.ndim == 2 and "decoder" not in name:
            count = mask.count_nonzero(1)
            return (mask.size(1) - count if "pad" in name else count), mask.size(1)
    if not named or named[0][1].ndim < 2:
        return None
    first, rows = named[0][1], named[0][1].size(0)
    for name, other in named[1:]:
        whole = not other.is_floating_point()
        if other.shape == first.shape[:2] and other.dtype == torch.bool:  # a mask without a name
            counts = other.sum(1)
            return torch.where(other[:, 0].all(), counts, other.size(1) - counts), other.size(1)
        if other.shape != (rows,) or not (whole and other.is_cpu):
            continue
        could_be_lengths = ("len" in name or name.isdigit()) and int(other.min()) > 0
        if could_be_lengths and (longest := int(other.max())) in first.shape[1:]:
            return other.clone(), longest
    if first.ndim == 2 and first.dtype in (torch.int64, torch.int32) and first.size(1) >= 8:
        return _lengths_of_ids(first), first.size(1)
    return None


def _lengths_of_ids(ids: torch.Tensor) -> torch.Tensor:
    """The commonest last token is padding only if it comes in runs, and hardly anywhere else."""
    is_last = ids == ids[:, -1].mode().values
    pads = is_last.flip(1).cumprod(1).sum(1) % ids.size(1)  # no row is all padding
    elsewhere = is_last[:, 1:].sum() - pads.sum()  # the first may be a start token of that id
    return ids.size(1) - pads * ((pads.max() > 1) & (10 * elsewhere <= pads.sum()))
