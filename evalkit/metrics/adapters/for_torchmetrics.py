"""torchmetrics. Its own `merge_state` reorders lists and mishandles means, so it is not used."""

from typing import Any

import torch
from torchmetrics import Metric, MetricCollection, MetricTracker
from torchmetrics.utilities.data import dim_zero_sum

from evalkit.metrics.adapters.common import is_stock, refused


def adapt(metric: Any, name: str) -> "Replayed":
    if isinstance(metric, MetricTracker):
        raise refused(metric, name, "it keeps a history across epochs. Pass the metric inside it.")
    members = _members(metric)
    # Compute groups are guessed from the first batch, and each worker's first is another one.
    grouped = len(members) > 1 and metric._enable_compute_groups
    return (Spread if all(map(_only_sums, members)) and not grouped else Replayed)(metric)


def _members(metric: Any) -> list[Any]:
    return (
        list(metric.values(copy_state=False)) if isinstance(metric, MetricCollection) else [metric]
    )


def _only_sums(metric: Any) -> bool:
    return (
        is_stock(metric, "torchmetrics", "update", "compute")
        and metric.full_state_update is False  # its update does not read its state
        and not any(isinstance(child, Metric) for child in list(metric.modules())[1:])
        and set(metric._reductions.values()) == {dim_zero_sum}
        and all(torch.is_tensor(zero) and not zero.any() for zero in metric._defaults.values())
    )


class Replayed:
    def __init__(self, metric: Any) -> None:
        self._inner = metric

    def reset(self) -> None:
        self._inner.to("cpu").reset()

    def update(self, *args: Any) -> None:
        self._inner.update(*args)

    def compute(self) -> Any:
        for part in self._inner.modules():
            if isinstance(part, Metric):
                part._to_sync = part.sync_on_compute = False
                part._computed = None
        return self._inner.compute()

    def to(self, device: torch.device) -> None:
        self._inner.to(device)


class Spread(Replayed):
    """Merges and computes on the CPU, which is where a state from another rank arrives."""

    def merge(self, other: "Spread") -> None:
        for ours, theirs in zip(_members(self._inner.cpu()), _members(other._inner), strict=True):
            for state in ours._defaults:
                setattr(ours, state, getattr(ours, state) + getattr(theirs, state).cpu())
            ours._update_count += theirs._update_count

    def compute(self) -> Any:
        self._inner.cpu()
        return super().compute()
