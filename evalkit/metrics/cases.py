"""How a built-in metric gives a value for each sample of a batch, when someone wants them."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

Given = list[tuple[object, "Rows"]]  # a metric, and what it gave

_given: ContextVar[Given | None] = ContextVar("given", default=None)


class Rows(NamedTuple):
    """What a metric gave for one batch."""

    columns: dict[str, Any]  # "" is its only one
    weights: Any = None  # of each row, such as its tokens

    @property
    def size(self) -> int:
        return len(next(iter(self.columns.values())))

    def joined(self, size: int) -> "Rows":
        """A Mean's rows as that many, each the mean of its neighbours, as of a sample's tokens."""
        weights = self.weights.reshape(size, -1)
        totals = torch.where(weights == 0, 0, self.columns[""].reshape(size, -1) * weights)
        return Rows({"": totals.sum(1) / weights.sum(1)}, weights.sum(1))

    def on_host(self) -> "Rows":
        columns = {name: torch.as_tensor(it).cpu().numpy() for name, it in self.columns.items()}
        return Rows(columns, None if self.weights is None else self.weights.cpu().numpy())


@contextlib.contextmanager
def collected() -> Iterator[Given]:
    given: Given = []
    token = _given.set(given)
    try:
        yield given
    finally:
        _given.reset(token)


def are_wanted() -> bool:
    return _given.get() is not None


def give(metric: object, columns: dict[str, Any], weights: Any = None) -> None:
    """The values are kept, so they must not be views of the batch."""
    if (given := _given.get()) is not None:
        given.append((metric, Rows(columns, weights)))
