"""torcheval, which never syncs across ranks by itself."""

import copy
from typing import Any

import torch

from evalkit.metrics.adapters import is_stock, refused
from evalkit.metrics.contract import takes


def adapt(metric: Any, name: str) -> "InOrder":
    if type(metric).__name__ == "Throughput":
        raise refused(metric, name, "it measures time. Use result.samples / result.profile.wall.")
    # Lists keep the order of arrival, and windows keep only the latest batches.
    counts_only = not any(isinstance(s, list | dict) for s in metric.state_dict().values())
    stock = is_stock(metric, "torcheval", "update", "compute", "merge_state", "reset")
    windowed = any(".window." in base.__module__ for base in type(metric).__mro__)
    return (Mergeable if counts_only and stock and not windowed else InOrder)(metric)


class InOrder:
    def __init__(self, metric: Any) -> None:
        self._inner = metric
        self._updates = 0

    def reset(self) -> None:
        self._inner.to("cpu").reset()
        self._updates = 0

    def _accepts(self, keyword: str) -> bool:
        return takes(self._inner.update, keyword)

    def update(self, *args: Any, **kwargs: Any) -> None:
        self._inner.update(*args, **kwargs)
        self._updates += 1

    def compute(self) -> Any:
        return self._inner.compute()

    def to(self, device: torch.device) -> None:
        self._inner.to(device)


class Mergeable(InOrder):
    """Merges and computes on the CPU, which is where a state from another rank arrives."""

    def compute(self) -> Any:
        return self._inner.to("cpu").compute()

    def merge(self, other: "Mergeable") -> None:
        # A state may take its shape from the first batch, so one without any is kept out.
        if other._updates and self._updates:
            self._inner.to("cpu").merge_state([other._inner])
        elif other._updates:
            self._inner = copy.deepcopy(other._inner)
        self._updates += other._updates
