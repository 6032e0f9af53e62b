"""The one place that chooses between numba, NumPy and torch."""

import functools
import importlib
from typing import Any

import torch

WORTH_COMPILING = 1 << 16  # elements. A job with fewer in each batch never waits for numba to load.


def uses_numpy(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def compiled_for(size: int) -> Any:
    """The compiled kernels, or None if NumPy is to do a job of this size."""
    return _compiled() if size >= WORTH_COMPILING else None


@functools.cache
def _compiled() -> Any:
    try:
        return importlib.import_module("evalkit.metrics.kernels.compiled")
    except ImportError:  # the `fast` extra is missing, or its numba does not support this NumPy
        return None
