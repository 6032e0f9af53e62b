"""The running score: what `peek` returns, and how often it may be refreshed.

A peek is queued behind the earlier batches, so that its counts and scores cover the same ones.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from evalkit.pool.partial_result import PartialResult

PEEK_SHARE = 0.02  # of the time that passes, what refreshing may cost
_BURST = 1.0  # seconds' worth of that allowance that can be saved up


@dataclass(frozen=True)
class Snapshot:
    """The scores after the first `batches` batches."""

    metrics: dict[str, Any] = field(default_factory=dict)
    samples: int | None = 0
    batches: int = 0


class RunningScore:
    """The latest snapshot of one epoch. A refresh that comes after `reset` lands in the old one."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self.snapshot = Snapshot()
        self.refreshing = False
        self.next_at = 0.0

    def accept(self, part: PartialResult) -> None:
        if part.batches >= self.snapshot.batches:
            scores = {name: part.scores[name] for name in self.names if name in part.scores}
            self.snapshot = Snapshot(scores, part.samples, part.batches)

    def refresh(self, peek: Callable[[Callable[[PartialResult], None]], None]) -> None:
        try:
            self.refreshing = True
            peek(self._refreshed)
        except BaseException:
            self.refreshing = False
            raise

    def _refreshed(self, part: PartialResult) -> None:
        try:
            part.finished("peek")
            self.accept(part)
            self.next_at = max(self.next_at, time.monotonic() - _BURST) + part.cost / PEEK_SHARE
        finally:
            self.refreshing = False
