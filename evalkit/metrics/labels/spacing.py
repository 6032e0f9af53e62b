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


def of_the_affine(*batches: Any, blank: bool) -> NDArray[Any] | None:
    """Of the first that has one: shaped (case, axis), or (axis,) if it is not of a batch.

    A MetaTensor that was given no affine has the identity. That comes last, and only with `blank`.
    """
    found = [affine for batch in batches if (affine := _affine_of(batch)) is not None]
    telling = [it for it in found if (it != np.eye(it.shape[-1])).any()]
    if not (usable := telling or (found if blank else [])):
        return None
    return np.linalg.norm(usable[0][..., :-1, :-1], axis=-2)


def _affine_of(batch: Any) -> NDArray[Any] | None:
    if isinstance(batch, list | tuple):  # as decollate_batch gives
        each = [_affine_of(case) for case in batch if isinstance(case, torch.Tensor)]
        known = [it for it in each if it is not None]
        return np.stack(known) if known else None
    affine = getattr(batch, "affine", None) if isinstance(batch, torch.Tensor) else None
    return None if affine is None else np.asarray(affine.cpu(), float)


def _positive(spacing: Any) -> NDArray[Any]:
    """As an array, which is empty if they are not all positive numbers."""
    try:
        sizes = np.asarray(spacing.tolist() if torch.is_tensor(spacing) else spacing, float)
    except (TypeError, ValueError):
        return np.empty(0)
    return sizes if ((sizes > 0) & (sizes < math.inf)).all() else np.empty(0)
