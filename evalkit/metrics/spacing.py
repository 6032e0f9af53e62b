"""The size of a pixel along each axis: as an argument, or from a MONAI `MetaTensor`."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from evalkit.base.errors import InputError


def checked_spacing(spacing: Any) -> tuple[float, ...]:
    sizes = tuple(_positive(spacing).reshape(-1).tolist())
    if not 1 <= len(sizes) <= 3:
        raise InputError(
            f"spacing must be a positive number, one for each axis, or 'affine', not {spacing!r}."
        )
    return sizes


def for_each_case(spacing: Any, cases: int, axes: int) -> NDArray[Any]:
    # torch's collate function turns each sample's tuple into a tensor for each axis.
    by_axis = isinstance(spacing, list | tuple) and all(
        torch.is_tensor(it) and it.shape == (cases,) for it in spacing
    )
    sizes = _positive(torch.stack(spacing, 1) if by_axis and len(spacing) == axes else spacing)
    if sizes.shape != (cases, axes):
        raise InputError(
            f"A batch's spacing must be positive numbers shaped ({cases}, {axes}): one for each "
            f"case and axis. Got {spacing!r}."
        )
    return sizes


def of_the_affine(*tensors: Any) -> NDArray[Any] | None:
    """Of the first that has one: shaped (case, axis), or (axis,) if it is not of a batch."""
    for tensor in tensors:
        if (
            isinstance(tensor, torch.Tensor)
            and (affine := getattr(tensor, "affine", None)) is not None
        ):
            return np.linalg.norm(np.asarray(affine.cpu(), float)[..., :-1, :-1], axis=-2)
    return None


def _positive(spacing: Any) -> NDArray[Any]:
    """As an array, which is empty if they are not all positive numbers."""
    try:
        sizes = np.asarray(spacing.tolist() if torch.is_tensor(spacing) else spacing, float)
    except (TypeError, ValueError):
        return np.empty(0)
    return sizes if ((sizes > 0) & (sizes < math.inf)).all() else np.empty(0)
