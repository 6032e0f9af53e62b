"""How many samples a batch holds, where that is beyond doubt."""

import numpy as np
import torch

from evalkit.batches.walking import leaves


def count_samples(*args: object) -> int | None:
    """The leading dimension or list length that all arguments agree on, or None."""
    # The usual case comes first, as each call shows for a tiny batch.
    if len(args) == 2 and type(args[0]) is torch.Tensor and type(args[1]) is torch.Tensor:
        output, target = args[0], args[1]
        shape, other = (
            () if output.is_nested else output.shape,
            () if target.is_nested else target.shape,
        )
        if shape and other and shape[0] == other[0]:
            return shape[0]
    sizes = set()
    for _, leaf in leaves(args, into_lists=False):
        if isinstance(leaf, torch.Tensor | np.ndarray):
            if leaf.ndim:  # a scalar, such as a loss, says nothing about the size
                sizes.add(leaf.size(0) if isinstance(leaf, torch.Tensor) else len(leaf))
        elif isinstance(leaf, list):
            sizes.add(len(leaf))
    return sizes.pop() if len(sizes) == 1 else None
