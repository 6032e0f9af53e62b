"""MONAI. Its metrics keep a row for each sample, which any worker can work out."""

from operator import itemgetter
from typing import Any

import torch
from monai.metrics import CumulativeAverage, CumulativeIterationMetric

from evalkit.metrics.adapters import is_stock, refused
from evalkit.metrics.contract import current_index, takes


def adapt(metric: Any, name: str) -> "InOrder":
    if isinstance(metric, CumulativeIterationMetric):
        stock = is_stock(metric, "monai", "__call__", "_compute_tensor", "_compute_list", "reset")
        return (Mergeable if stock else InOrder)(metric)
    if not hasattr(metric, "aggregate"):
        raise refused(metric, name, "it keeps no total. Wrap it as metrics.PerBatch(metric).")
    return InOrder(metric)


class InOrder:
    def __init__(self, metric: Any) -> None:
        self._inner = metric

    def reset(self) -> None:
        self._inner.reset()

    def _accepts(self, keyword: str) -> bool:
        metric = self._inner
        if keyword in ("y_pred", "y") or not hasattr(metric, "_compute_tensor"):
            return takes(metric if callable(metric) else metric.append, keyword)
        return takes(metric._compute_tensor, keyword)  # `__call__` passes any keyword on to it

    def update(self, *args: Any, **kwargs: Any) -> Any:
        return (self._inner if callable(self._inner) else self._inner.append)(*args, **kwargs)

    def compute(self) -> Any:
        metric = self._inner
        if isinstance(metric, CumulativeAverage):
            metric.is_distributed = False
        elif metric._buffers is not None:  # marked as gathered, so that it gathers nothing
            device = metric._buffers[0][0].device
            columns = [[row.to(device) for row in column] for column in metric._buffers]
            metric._synced_tensors, metric._synced = [torch.stack(c) for c in columns], True
        return metric.aggregate()


class Mergeable(InOrder):
    """Keeps each batch's rows with its index, so that unreduced results come in serial order."""

    def __init__(self, metric: Any) -> None:
        super().__init__(metric)
        self._batches: list[tuple[int, list[list[torch.Tensor]]]] = []

    def reset(self) -> None:
        super().reset()
        self._batches = []

    def update(self, *args: Any, **kwargs: Any) -> Any:
        self._inner._buffers = None
        values = self._inner(*args, **kwargs)
        self._batches.append((current_index(len(self._batches)), self._inner._buffers))
        return values

    def merge(self, other: "Mergeable") -> None:
        self._batches += other._batches

    def compute(self) -> Any:
        batches = [buffers for _, buffers in sorted(self._batches, key=itemgetter(0))]
        columns = [
            [row for rows in column for row in rows] for column in zip(*batches, strict=True)
        ]
        self._inner._buffers = columns or None
        return super().compute()
