"""Copies of a batch that is read ahead, since its source may refill one buffer."""

import copy
from collections.abc import MutableMapping, Sequence
from typing import Any

from torch.utils.data import DataLoader

from evalkit.base.loader_wrappers import unwrap
from evalkit.batches.packing import copy_array, is_array

_DEEPEST = 16  # a container may hold itself


def may_refill(source: Any) -> bool:
    source = unwrap(source)[0]
    if isinstance(source, DataLoader):  # whose collating, or whose workers, make new tensors
        return source.batch_sampler is None and not source.num_workers
    return not isinstance(source, Sequence)


def secured(batch: Any, depth: int = _DEEPEST) -> Any:
    """With containers and arrays of its own. Tensors that need gradients stay in their graph."""
    if is_array(batch):
        return batch if getattr(batch, "requires_grad", False) else copy_array(batch)
    if depth and isinstance(batch, MutableMapping):
        twin = copy.copy(batch)
        for key, value in batch.items():
            twin[key] = secured(value, depth - 1)
        return twin
    if depth and (type(batch) in (list, tuple) or hasattr(type(batch), "_make")):
        items = [secured(item, depth - 1) for item in batch]
        return getattr(type(batch), "_make", type(batch))(items)
    return batch
