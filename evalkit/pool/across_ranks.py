"""Any strategy, across ranks.

Metrics that can merge are scored on every rank, and their states meet on rank 0. The inputs of
the others travel to rank 0, which replays them in the serial order.
"""

import dataclasses
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future

from evalkit.base.interrupts import uninterrupted
from evalkit.distributed.audit import PassLog, Statement
from evalkit.distributed.mailbox import Mailbox
from evalkit.metrics.contract import preloaded
from evalkit.pool.backend import Backend, Options
from evalkit.pool.courier import Courier
from evalkit.pool.gpu import Gpu
from evalkit.pool.leader import Leader
from evalkit.pool.roster import Roster
from evalkit.pool.scorer import Batch, CutShort, Partial, Purpose
from evalkit.pool.serial import Serial
from evalkit.timing.phases import Wait
from evalkit.workers import transfer


class AcrossRanks:
    """An exchange lasts from the first use until `compute` has returned, and has its own thread."""

    def __init__(
        self, roster: Roster, options: Options, make: Callable[[Roster, Options], Backend]
    ) -> None:
        self._box = Mailbox.next("pool")
        self._preloaded = {name: preloaded(roster.templates[name]) for name in roster.replayed}
        self._options, self._replays = options, bool(roster.replayed)
        accelerator = transfer.accelerator() if make is Gpu else None
        self._device = transfer.checked_device(accelerator) if accelerator else None
        # With nothing to spread, the local backend still counts the batches.
        self._local = (make if roster.spread else Serial)(roster.only(roster.spread), options)
        self._owner: Backend | None = None
        if roster.replayed and self._box.rank == 0:
            quiet = dataclasses.replace(options, on_batch=None, lane="in-order worker")
            try:
                self._owner = make(roster.only(roster.replayed), quiet)
            except BaseException:
                self._local.close(0, "its twin could not start")
                raise
        self.workers = self._local.workers + (self._owner.workers if self._owner else 0)
        self._courier: Courier | None = None
        self._epoch = -1
        self._begin_epoch()

    def _begin_epoch(self) -> None:
        self._epoch += 1
        self._exchanges = 0
        self._first_step = self._step = self._scored = 0
        self._cut_short: CutShort | None = None
        self._statement = Statement(preloaded=self._preloaded)
        self._passes = PassLog()

    def next_place(self) -> int:
        return self._step * self._box.world_size + self._box.rank

    def expect_given_places(self) -> None:
        self._statement.given = True

    def _exchange_box(self) -> Mailbox:
        return self._box.within(f"{self._epoch}.{self._exchanges}")

    def _exchange(self) -> Courier:
        if self._courier is None:
            box = self._exchange_box()
            first = self._first_step * box.world_size
            if self._statement.given:
                first = self._scored
            leader = Leader(box, self._owner, first, self._device) if box.rank == 0 else None
            with uninterrupted():
                self._courier = Courier(box, self._local, leader, self._options)
        return self._courier

    @property
    def failure(self) -> BaseException | None:
        return self._local.failure or (self._owner.failure if self._owner else None)

    def submit(self, batch: Batch) -> None:
        courier = self._exchange()
        try:
            if self._replays:
                courier.send(batch, self._statement.given, self.attend)
            self._local.submit(batch)
            self._step += 1
            self._statement.places.append(batch.place)
        except KeyboardInterrupt:
            self._cut_short = CutShort.at(batch.place)
            raise

    def skip(self) -> None:
        if self._replays:
            self._exchange().skip(self.next_place())
        self._step += 1

    def gather(self, purpose: Purpose) -> "Future[Partial]":
        if purpose == "peek":
            if self._exchanges and self._courier is None:  # nothing has happened since `compute`
                return _resolved(Partial(batches=-1))
            return self._exchange().ask()
        part = self._local.wait(self._local.gather("compute"))
        self._statement.steps, self._statement.passes = self._step, self._passes.passes()
        return self._exchange().finish(part, self._statement)

    def wait(self, future: "Future[Partial]") -> Partial:
        courier = self._exchange()
        with Wait.ranks:
            while not _is_done(future, 0.1):
                self.attend()
        self._end_exchange("")
        self._exchanges += 1
        part = future.result()
        self._first_step = self._step = courier.steps
        self._scored = part.batches
        return part

    def attend(self) -> None:
        if self._cut_short is not None:
            raise self._cut_short
        self._local.attend()
        if self._owner is not None:
            self._owner.attend()

    @uninterrupted()
    def _end_exchange(self, reason: str) -> None:
        courier, self._courier = self._courier, None
        if reason:
            self._exchange_box().leave(reason)
        if courier is not None:
            courier.stop()

    def give_up(self, reason: str) -> None:
        """Tell the other ranks that this one will not finish the epoch."""
        self._end_exchange(reason)

    def reset(self) -> None:
        self._end_exchange("it called reset() without compute()" if self._courier else "")
        self._local.reset()
        if self._owner is not None:
            self._owner.reset()
        self._begin_epoch()

    def close(self, timeout: float | None, reason: str = "") -> bool:
        unfinished = self._courier is not None or not self._exchanges
        try:
            if self._courier is not None:
                self._courier.stopping.set()
            if self._owner is not None:  # first, since the courier may be blocked on its backlog
                self._owner.close(0, "the pool is closing")
        finally:
            try:
                self._end_exchange(reason or "it closed its pool without compute()" * unfinished)
            finally:
                ended = self._local.close(timeout, reason)
        return ended


@uninterrupted()  # or the future could be left locked
def _is_done(future: "Future[Partial]", timeout: float) -> bool:
    return bool(futures.wait([future], timeout).done)


def _resolved(part: Partial) -> "Future[Partial]":
    future: Future[Partial] = Future()
    future.set_result(part)
    return future
