"""What a `Scorer` is given, and the errors that it gives back."""

from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from evalkit.base.errors import BackgroundError
from evalkit.batches.packing import Packed

# Why state is collected. After "last" the metrics are not used again, so they need no copies.
Purpose: TypeAlias = Literal["peek", "compute", "last"]


class Batch(NamedTuple):
    number: int  # its index in the serial order
    packed: Packed
    samples: int | None
    autocast: torch.dtype | None
    keywords: tuple[str, ...] = ()  # the names of the last arguments in `packed`
    is_shrunk: bool = False  # then `packed` has each metric's own arguments, by its name

    def with_arguments(self, packed: Packed) -> "Batch":
        return Batch(self.number, packed, *self[2:])  # `_replace` takes three times as long


class Report(NamedTuple):
    purpose: Purpose


class Reset:
    pass


class Resume(NamedTuple):
    """Metrics that have seen some batches, to use in place of new ones."""

    metrics: dict[str, Any]
    samples: int | None
    batches: int


Message: TypeAlias = Report | Reset | Resume  # what every worker answers


class MetricFailed(BackgroundError):
    """A metric's `update` raised."""

    metric = ""


class BatchInterrupted(BackgroundError):
    """Only some of the metrics may have been given a batch."""

    @classmethod
    def at(cls, index: int) -> "BatchInterrupted":
        return cls(
            f"Batch {index} was interrupted half-way through its metrics. "
            "Call reset() and start again."
        )
