"""How many samples a batch holds, where that is beyond doubt."""

import numpy as np
import torch

from evalkit.batches.walking import leaves


def count_samples(*args: object) -> int | None:
    """The leading dimension or list length that all arguments agree on, or None."""
    sizes = set()
    for _, leaf in leaves(args, into_lists=False):
        if isinstance(leaf, torch.Tensor | np.ndarray):
            if leaf.ndim:  # a scalar, such as a loss, says nothing about the size
                sizes.add(leaf.size(0) if isinstance(leaf, torch.Tensor) else len(leaf))
        elif isinstance(leaf, list):
            sizes.add(len(leaf))
    return sizes.pop() if len(sizes) == 1 else None
