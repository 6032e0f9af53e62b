"""What a pool asks of a strategy, and how it finds one by name."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from evalkit.base.checks import one_of, whole_number
from evalkit.base.plugins import subclasses_in
from evalkit.pool.messages import Batch, Purpose, Renewal, Take
from evalkit.pool.metric_set import MetricSet
from evalkit.pool.partial_result import PartialResult
from evalkit.workers.threads import GRACE

Deliver: TypeAlias = Callable[[PartialResult], object]


@dataclass
class Choice:
    """What `auto` has chosen. It outlasts an epoch, so that the next one starts with it."""

    strategy: str = "serial"
    reason: str = "there were too few batches to measure"
    batches_seen: int = 0  # in all epochs
    expected: int | None = None  # in each epoch


@dataclass(frozen=True)
class Options:
    workers: int | None
    max_bytes: int
    stall_after: float | None
    on_batch: Callable[[int, dict[str, Any]], object] | None
    lane: str = "worker"
    choice: Choice | None = None


class Strategy(ABC):
    """Creating one takes no thread, process or descriptor. Only `start` does."""

    name: ClassVar[str]
    position: ClassVar[int] = 99  # in lists of strategies
    has_workers: ClassVar[bool] = False
    on_device: ClassVar[bool] = False  # whether the metrics' state is on an accelerator
    is_fixed: ClassVar[bool] = True  # or else it chooses one of the others

    def __init__(self, metrics: MetricSet, options: Options) -> None:
        self.metrics, self.options = metrics, options
        self.workers = 0
        self.failure: BaseException | None = None  # the first one, until `reset`
        self._is_new = True  # its scorers have had no `Take`

    @property
    def running(self) -> "Strategy":
        """The one that does the work."""
        return self

    @property
    def reason(self) -> str:
        """Why that one was chosen, unless the user chose it."""
        return ""

    @classmethod  # noqa: B027
    def check_available(cls) -> None:
        """Raise `UnavailableError` if this machine cannot run it."""

    def start(self) -> None:  # noqa: B027
        """Start the workers, unless they are running."""

    def renew(self, renewal: Renewal) -> None:
        """Bring the copies up to date, and reset them. This comes before an epoch's first batch."""
        history = renewal.history if self._is_new else renewal.merged
        history = {name: it for name, it in history.items() if name in self.metrics.templates}
        stale = renewal.stale.union(history) if renewal.resets else renewal.stale
        self._take(Take(stale, history, renewal.resets))
        self._is_new = False

    def _take(self, message: Take) -> None:
        """Give each scorer the message, with copies of its metrics in place of their names."""
        raise NotImplementedError

    def with_metrics(self, metrics: MetricSet) -> "Strategy":
        """Between epochs. Gives itself, or a replacement that has yet to be started."""
        replacement = type(self)(metrics, self.options)
        self.stop(GRACE)
        return replacement

    @abstractmethod
    def submit(self, batch: Batch) -> None:
        """Score it, now or later. Its arrays are the caller's again when this returns."""

    @abstractmethod
    def collect(self, purpose: Purpose) -> PartialResult:
        """Wait for the state after all batches so far."""

    def peek(self, deliver: Deliver) -> None:
        """Have the state after the batches so far delivered, on any thread. Any thread may ask."""
        deliver(self.collect("peek"))

    def poll(self) -> None:
        """Do what is due on the calling thread: show output, deliver values, raise a failure."""
        if self.failure is not None:
            raise self.failure

    @abstractmethod
    def reset(self) -> "Strategy":
        """Drop this epoch. Gives itself, or a replacement that has yet to be started."""

    def drain(self, timeout: float | None) -> bool:
        """Wait for the batches so far, and say whether they were scored in time."""
        return True

    def stop(self, grace: float, reason: str = "") -> bool:
        """End the workers, and say whether all ended within `grace` seconds."""
        return True


@functools.cache
def strategies() -> dict[str, type[Strategy]]:
    found = subclasses_in(__name__.rpartition(".")[0], Strategy)  # type: ignore[type-abstract]
    return {kind.name: kind for kind in sorted(found, key=lambda kind: kind.position)}


def fixed_strategies() -> list[str]:
    return [name for name, kind in strategies().items() if kind.is_fixed]


def checked_strategy(name: str, workers: int | None) -> type[Strategy]:
    """Refuse what cannot work, before any time goes into building metrics."""
    if workers is not None:
        whole_number("workers", workers)
    kind = strategies()[one_of("strategy", name, strategies())]
    kind.check_available()
    return kind
