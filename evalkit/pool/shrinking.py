"""Has the metrics shrink a large batch where it is, so that less of it is copied."""

import torch

from evalkit.batches.packing import Packed, pack
from evalkit.metrics.contract import shrink_of
from evalkit.pool.metric_set import MetricSet
from evalkit.timing.phases import SHRINKING

LARGE = 1 << 20  # bytes


def all_shrink(metrics: MetricSet) -> bool:
    """If one metric needs the batch as it is, that has to be copied anyway."""
    return all(map(shrink_of, metrics.templates.values()))


def shrunk(metrics: MetricSet, packed: Packed) -> Packed | None:
    """Each metric's own arguments, by its name."""
    shrinks = {name: shrink_of(it) for name, it in metrics.templates.items()}
    try:
        with SHRINKING, torch.no_grad():
            # Equal functions, such as the argmax of two built-ins, run once.
            done = {it: tuple(it(*packed.unpack())) for it in dict.fromkeys(shrinks.values())}
    except Exception:  # `update` will meet it again, and then report it with its metric and batch
        return None
    return pack({name: done[shrink] for name, shrink in shrinks.items()})
