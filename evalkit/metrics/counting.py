"""How many samples a batch holds, where that is beyond doubt."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch


def count_samples(*args: object) -> int | None:
    """The leading dimension or list length that all arguments agree on, or None."""
    sizes = set(_sizes(args))
    return sizes.pop() if len(sizes) == 1 else None


def _sizes(values: Iterable[object]) -> Iterable[int]:
    for value in values:
        if isinstance(value, torch.Tensor | np.ndarray):
            if value.ndim:  # a scalar, such as a loss, has no say
                yield value.size(0) if isinstance(value, torch.Tensor) else len(value)
        elif isinstance(value, Mapping):
            yield from _sizes(value.values())
        elif isinstance(value, tuple):  # fields, such as (logits, hidden)
            yield from _sizes(value)
        elif isinstance(value, list):
            yield len(value)
