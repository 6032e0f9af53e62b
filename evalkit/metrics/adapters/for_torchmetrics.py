"""torchmetrics. Its own `merge_state` reorders lists and mishandles means, so it is not used."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torchmetrics import Metric, MetricCollection, MetricTracker, MinMaxMetric
from torchmetrics.utilities.data import dim_zero_sum

from evalkit.metrics.adapters.common import is_stock, refused


def adapt(metric: Any, name: str) -> "InOrder":
    if isinstance(metric, MetricTracker):
        raise refused(metric, name, "it keeps a history across epochs. Pass the metric inside it.")
    members = _members(metric)
    # Compute groups are guessed from the first batch, and each worker's first is another one.
    grouped = len(members) > 1 and metric._enable_compute_groups
    return (Mergeable if all(map(_only_sums, members)) and not grouped else InOrder)(metric)


def _members(metric: Any) -> list[Any]:
    return (
        list(metric.values(copy_state=False)) if isinstance(metric, MetricCollection) else [metric]
    )


def _only_sums(metric: Any) -> bool:
    return (
        is_stock(metric, "torchmetrics", "update", "compute", "reset")
        and metric.full_state_update is False  # its update does not read its state
        and not any(isinstance(child, Metric) for child in list(metric.modules())[1:])
        and set(metric._reductions.values()) == {dim_zero_sum}
        and all(torch.is_tensor(zero) and not zero.any() for zero in metric._defaults.values())
        and not any(_kept_through_reset(metric, filled=True))  # each copy would add it once more
    )


def _kept_through_reset(metric: Any, filled: bool = False) -> Iterator[str]:
    """The states that `reset` leaves, such as FID's real statistics, if `filled` or now."""
    nested = any(isinstance(child, Metric) for child in list(metric.modules())[1:])
    if type(metric).reset is Metric.reset or nested:
        return
    twin = copy.copy(metric)  # it shares any network, and gets states of its own
    for name, default in metric._defaults.items():
        setattr(twin, name, default + 1 if filled else copy.deepcopy(getattr(metric, name)))
    twin.reset()
    for name, default in metric._defaults.items():
        if _total(getattr(twin, name)) != _total(default):
            yield name


def _total(state: Any) -> float:
    parts = state if isinstance(state, list) else [state]
    return sum(float(part.double().abs().sum()) for part in parts if torch.is_tensor(part))


class InOrder:
    def __init__(self, metric: Any) -> None:
        self._inner = metric

    def reset(self) -> None:
        self._inner.to("cpu").reset()

    def _accepts(self, keyword: str) -> bool:
        return any(member._filter_kwargs(**{keyword: None}) for member in _members(self._inner))

    def _history_keepers(self) -> list[Any]:
        return [part for part in self._inner.modules() if isinstance(part, MinMaxMetric)]

    def _preloaded(self) -> float:
        parts = (part for part in self._inner.modules() if isinstance(part, Metric))
        kept = (getattr(part, name) for part in parts for name in _kept_through_reset(part))
        return sum(map(_total, kept))

    def update(self, *args: Any, **kwargs: Any) -> None:
        self._inner.update(*args, **kwargs)

    def compute(self) -> Any:
        for part in self._inner.modules():
            if isinstance(part, Metric):
                part._to_sync = part.sync_on_compute = False
                part._computed = None
        return self._inner.compute()

    def to(self, device: torch.device) -> None:
        self._inner.to(device)


class Mergeable(InOrder):
    """Merges and computes on the CPU, which is where a state from another rank arrives."""

    def merge(self, other: "Mergeable") -> None:
        for ours, theirs in zip(_members(self._inner.cpu()), _members(other._inner), strict=True):
            for state in ours._defaults:
                setattr(ours, state, getattr(ours, state) + getattr(theirs, state).cpu())
            ours._update_count += theirs._update_count

    def compute(self) -> Any:
        self._inner.cpu()
        return super().compute()


Replayed, Spread = InOrder, Mergeable  # their names in an earlier release's pickles
