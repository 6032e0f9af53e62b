"""What a `Scorer` is given, and the errors that it gives back."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from evalkit.base.errors import BackgroundError, InputError
from evalkit.batches.packing import Packed
from evalkit.pool.history import History, Outline

# Why state is collected. After "last" the metrics are not used again, so they need no copies.
# "hand on" is the same, but their history is wanted.
Purpose: TypeAlias = Literal["peek", "compute", "last", "hand on"]


class Batch(NamedTuple):
    number: int  # its index in the serial order
    packed: Packed
    samples: int | None
    autocast: torch.dtype | None
    keywords: tuple[str, ...] = ()  # the names of the last arguments in `packed`
    is_shrunk: bool = False  # then `packed` has each metric's own arguments, by its name
    tiny_size: int = 0  # in bytes, if it is only a few small CPU tensors

    def with_arguments(self, packed: Packed) -> "Batch":
        return Batch(self.number, packed, *self[2:])  # `_replace` takes three times as long


class Report(NamedTuple):
    purpose: Purpose


class Renewal(NamedTuple):
    """What a strategy must do to its copies before it goes on."""

    resets: int  # none within an epoch
    stale: frozenset[str]  # the metrics that need new copies
    merged: Mapping[str, History]  # news to the scorers, as it was computed after merging
    history: Mapping[str, History]  # all that is remembered, for scorers that are new


class Take(NamedTuple):
    """New copies of some metrics, which carry on from the old ones. Then all are reset."""

    metrics: Any  # by name; or for each worker, in a form that it can open
    history: Mapping[str, History]  # in place of the old copy's own; within an epoch, besides it
    resets: int


class Resume(NamedTuple):
    """Metrics that have seen some batches, to use in place of new ones."""

    metrics: dict[str, Any]
    taken: dict[str, Outline]
    samples: int | None
    batches: int


Message: TypeAlias = Report | Take | Resume  # what every worker answers


class MetricFailed(BackgroundError):
    """A metric's `update` raised."""

    metric = ""


class BatchRefused(MetricFailed, InputError):
    """It raised an `InputError`."""


class BatchInterrupted(BackgroundError):
    """Only some of the metrics may have been given a batch."""

    @classmethod
    def at(cls, index: int) -> "BatchInterrupted":
        return cls(
            f"Batch {index} was interrupted half-way through its metrics. "
            "Call reset() and start again."
        )
