"""Simulated models, metrics and loaders whose cost is known, so that the arithmetic is plain."""

import hashlib
import time
from collections.abc import Iterator
from typing import Any

import torch

from evalkit.base.checks import one_of

_BLOCK = bytes(1 << 20)


def spend(seconds: float, how: str) -> None:
    """Use up time by "sleep", or CPU time in "python" (holding the GIL) or in "native" code."""
    if how == "sleep":
        time.sleep(seconds)
        return
    until = time.thread_time() + seconds
    while (left := until - time.thread_time()) > 0:
        if how == "native":
            hashlib.sha256(memoryview(_BLOCK)[: max(4096, int(left * 5e8))])
        else:
            sum(number * number for number in range(500))


class SleepingModel(torch.nn.Module):
    """Stands in for a GPU: it waits, and leaves the cores and the GIL free."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        time.sleep(self.seconds)
        return inputs


class SlowMetric:
    """The sum of the targets, at a chosen cost for each batch."""

    def __init__(self, seconds: float, how: str = "sleep") -> None:
        self.seconds, self.how = seconds, one_of("how", how, ("sleep", "python", "native"))
        self.total = 0

    def reset(self) -> None:
        self.total = 0

    def update(self, output: Any, target: torch.Tensor) -> None:
        spend(self.seconds, self.how)
        self.total += int(target.sum())

    def merge(self, other: "SlowMetric") -> None:
        self.total += other.total

    def compute(self) -> int:
        return self.total


class SlowLoader:
    """`count` batches of `megabytes`, each after a wait that stands in for a disk."""

    def __init__(self, count: int, seconds: float = 0.0, megabytes: float = 0.001) -> None:
        self.count, self.seconds, self.megabytes = count, seconds, megabytes

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        inputs = torch.ones(1, int(self.megabytes * 250_000))
        for number in range(self.count):
            if self.seconds:
                time.sleep(self.seconds)
            yield inputs, torch.tensor([number])
