"""What `AsyncEvaluator` asks of a strategy."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from evalkit.pool.scorer import Batch, Partial, Purpose


@dataclass(frozen=True)
class Options:
    workers: int | None
    max_bytes: int
    stall_after: float | None
    on_batch: Callable[[int, dict[str, Any]], object] | None
    lane: str = "worker"


class Backend(Protocol):
    workers: int

    @property
    def failure(self) -> BaseException | None:
        """The first one. It stands until `reset`."""

    def submit(self, batch: Batch) -> None:
        """Score it, now or later. Its arrays are the caller's again when this returns."""

    def gather(self, purpose: Purpose) -> "Future[Partial]":
        """The state after exactly the batches submitted so far. Any thread may ask."""

    def wait(self, future: "Future[Partial]") -> Partial:
        """The result of `gather`, unless something fails first."""

    def attend(self) -> None:
        """Do what is due on the calling thread: show output, deliver values, raise a failure."""

    def reset(self) -> None: ...

    def close(self, timeout: float | None, reason: str = "") -> bool:
        """Let queued work finish for up to `timeout`, unless there is a `reason` to abort.

        Says whether the work finished and every worker ended.
        """
