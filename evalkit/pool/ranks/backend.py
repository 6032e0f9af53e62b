"""Any strategy, across ranks.

Mergeable metrics are updated on every rank, and their states are merged on rank 0. The inputs of
the other metrics go to rank 0, which scores them in the serial order.
"""

import dataclasses
from typing import Self

from evalkit.batches import transfer
from evalkit.distributed.audit import PassLog, RankSummary
from evalkit.distributed.mailbox import Mailbox
from evalkit.metrics.contract import preloaded
from evalkit.pool.messages import Batch, BatchInterrupted, Purpose, Renewal
from evalkit.pool.metric_set import MetricSet
from evalkit.pool.partial_result import PartialResult
from evalkit.pool.ranks.exchange import Exchange
from evalkit.pool.ranks.rank_zero import RankZero
from evalkit.pool.strategies.serial import Serial
from evalkit.pool.strategies.strategy import Deliver, Options, Strategy
from evalkit.timing.phases import Wait
from evalkit.workers.threads import GRACE


class AcrossRanks(Strategy):
    """An exchange lasts from the first use until `collect` has returned, and has its own thread."""

    has_workers = True

    def __init__(self, metrics: MetricSet, options: Options, kind: type[Strategy]) -> None:
        super().__init__(metrics, options)
        self._box = Mailbox.next("pool")
        self._kind = kind
        accelerator = transfer.accelerator() if kind.on_device else None
        self._device = transfer.checked_device(accelerator) if accelerator else None
        self._divide(metrics)
        self._exchange: Exchange | None = None
        self._epoch = -1
        self._begin_epoch()

    def _divide(self, metrics: MetricSet) -> None:
        """The first part scores this rank's batches, or only counts them. A second is rank 0's."""
        mergeable = metrics.only(metrics.mergeable).as_templates()  # their history comes back
        parts = [(self._kind if metrics.mergeable else Serial)(mergeable, self.options)]
        if metrics.in_order and self._box.rank == 0:
            quiet = dataclasses.replace(self.options, on_batch=None, lane="in-order worker")
            parts.append(self._kind(metrics.only(metrics.in_order), quiet))
        self.metrics, self._parts, self._has_in_order = metrics, parts, bool(metrics.in_order)
        self.workers = sum(part.running.workers for part in parts)

    def with_metrics(self, metrics: MetricSet) -> Self:
        old = self._parts
        self._divide(metrics)
        for part in old:
            part.stop(GRACE)
        return self

    def renew(self, renewal: Renewal) -> None:
        for part in self._parts:
            part.renew(renewal)
        if renewal.resets:
            in_order = self.metrics.only(self.metrics.in_order).templates
            self._summary.preloaded = {name: preloaded(it) for name, it in in_order.items()}

    @property
    def running(self) -> Strategy:
        return self._parts[0 if self.metrics.mergeable else -1].running

    @property
    def reason(self) -> str:
        return self._parts[0 if self.metrics.mergeable else -1].reason

    def start(self) -> None:
        for part in self._parts:
            part.start()

    def _begin_epoch(self) -> None:
        self._epoch += 1
        self._exchanges = 0
        self._first_step = self._step = self._scored = 0
        self.failure = None
        self._summary = RankSummary()
        self._passes = PassLog()

    @property
    def in_epoch(self) -> bool:
        """False if nothing has happened since `collect`."""
        return self._exchange is not None or not self._exchanges

    def next_index(self) -> int:
        return self._step * self._box.world_size + self._box.rank

    def expect_given_indices(self) -> None:
        self._summary.given = True

    def _exchange_box(self) -> Mailbox:
        return self._box.within(f"{self._epoch}.{self._exchanges}")

    def _running_exchange(self) -> Exchange:
        if self._exchange is None:
            box, rank_zero = self._exchange_box(), None
            if box.rank == 0:
                first = self._scored if self._summary.given else self._first_step * box.world_size
                in_order = self._parts[1] if self._has_in_order else None
                rank_zero = RankZero(box, in_order, first, self._device)
            self._exchange = Exchange(box, self._parts[0], rank_zero, self.options)
        self._exchange.start()
        return self._exchange

    def submit(self, batch: Batch) -> None:
        exchange = self._running_exchange()
        try:
            if exchange.has_posted:  # an interrupted compute() has sent this rank's final state
                self.failure = BatchInterrupted.at(batch.number)
                self.poll()
            if self._has_in_order:
                exchange.send(batch, self._summary.given, self.poll)
            self._parts[0].submit(batch)
            self._step += 1
            self._summary.indices.append(batch.number)
        except KeyboardInterrupt:
            self.failure = BatchInterrupted.at(batch.number)
            raise

    def skip(self) -> None:
        if self._has_in_order:
            self._running_exchange().skip(self.next_index())
        self._step += 1

    def peek(self, deliver: Deliver) -> None:
        self._running_exchange().peek(deliver)

    def collect(self, purpose: Purpose) -> PartialResult:
        own = self._parts[0].collect("compute")
        self._summary.steps, self._summary.passes = self._step, self._passes.passes()
        exchange = self._running_exchange()
        with Wait.ranks:
            exchange.post_final(own, self._summary)
            while not exchange.wait(0.1):
                self.poll()
        try:
            outcome = exchange.result()
            self._first_step = self._step = outcome.steps
            self._scored = outcome.part.batches
        finally:
            self._exchange, self._exchanges = None, self._exchanges + 1
            exchange.stop()
        return dataclasses.replace(outcome.part, history=exchange.in_order_history)

    def poll(self) -> None:
        super().poll()
        for part in self._parts:
            part.poll()

    def end_exchange(self, reason: str) -> None:
        """With a `reason`, tell the other ranks that this one will not finish it."""
        if reason:
            self._exchange_box().leave(reason)
        if self._exchange is not None:
            self._exchange.stop()
            self._exchange = None

    def reset(self) -> Self:
        self.end_exchange("it called reset() without compute()" if self._exchange else "")
        for at, part in enumerate(self._parts):
            self._parts[at] = part.reset()
        self._begin_epoch()
        return self

    def drain(self, timeout: float | None) -> bool:
        return self._parts[0].drain(timeout)

    def stop(self, grace: float, reason: str = "") -> bool:
        local, *in_order = self._parts
        self.failure = next((part.failure for part in self._parts if part.failure), self.failure)
        try:
            if self._exchange is not None:
                self._exchange.stopping = True
            for part in in_order:  # first, since the exchange may be blocked on its backlog
                part.stop(grace)
        finally:
            try:
                self.end_exchange(
                    reason or ("it closed its pool without compute()" if self.in_epoch else "")
                )
            finally:
                ended = local.stop(grace)
        return ended
