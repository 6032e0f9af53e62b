"""Scores the first batches serially, and then moves the metrics, with their state, if that pays."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Self

from evalkit.base.errors import EvalkitError, InputError
from evalkit.base.libraries import has_gpu_code
from evalkit.base.system.interrupts import Lock
from evalkit.base.text import shortened
from evalkit.batches import transfer
from evalkit.pool.messages import Batch, Purpose, Renewal
from evalkit.pool.metric_set import MetricSet
from evalkit.pool.partial_result import PartialResult
from evalkit.pool.strategies import choosing
from evalkit.pool.strategies.dispatcher import Dispatcher
from evalkit.pool.strategies.serial import Serial, on_host
from evalkit.pool.strategies.strategy import Choice, Deliver, Options, Strategy, strategies
from evalkit.workers.threads import GRACE

_ENOUGH = 0.03  # seconds of batches to choose by
_WORTH_WATCHING = 0.0003  # seconds; a quicker metric costs as much to hand over


class Auto(Strategy):
    """While it stays serial, it chooses again each time the batches have doubled."""

    name, has_workers, is_fixed = "auto", True, False

    def __init__(self, metrics: MetricSet, options: Options) -> None:
        self.metrics, self.options = metrics, options
        self._choice = options.choice or Choice()
        self._lock = Lock()  # another rank's peek is answered from another thread
        self._can_move = metrics.can_be_copied()
        if not self._can_move:
            self._choice.strategy, self._choice.reason = "serial", "a metric cannot be copied"
        own = metrics.as_templates() if self._can_move else metrics
        try:
            self._inner = strategies()[self._choice.strategy](own, options)
        except InputError:  # the last epoch's metrics could go to a process, and these cannot
            self._inner, self._choice.strategy = Serial(own, options), "serial"
        self._next_choice = 0  # the count of batches at which it measures again
        self._renewals: list[Renewal] = []  # this epoch's, to do again after a move
        self._has_moved = False
        self._begin_epoch()

    def _begin_epoch(self) -> None:
        self._meter, self._batches = choosing.Meter(), 0

    @property
    def running(self) -> Strategy:
        return self._inner

    @property
    def reason(self) -> str:
        return self._choice.reason

    @property
    def failure(self) -> BaseException | None:  # type: ignore[override]
        return self._inner.failure

    def start(self) -> None:
        self._inner.start()

    def renew(self, renewal: Renewal) -> None:
        if renewal.resets:
            self._renewals = [renewal]
        elif renewal.merged:
            self._renewals.append(renewal)
        if self._has_moved:  # the metrics that moved may be older than the workers' own copies
            renewal = renewal._replace(stale=frozenset(self.metrics.templates))
        with self._lock:
            self._inner.renew(renewal)
            self._has_moved = False

    def _catch_up(self, strategy: Strategy) -> None:
        for renewal in self._renewals:
            strategy.renew(renewal)

    def submit(self, batch: Batch) -> None:
        if type(self._inner) is not Serial or not self._can_move:
            self._inner.submit(batch)
        elif not self._batches and self._belongs_on_the_gpu(batch):
            self._inner = strategies()["gpu"](self.metrics, self.options)
            self._catch_up(self._inner)
            self._choice.reason = "the outputs are there, and every metric has code for it"
            self._inner.submit(batch)
        else:
            self._measure(on_host(batch))

    def _belongs_on_the_gpu(self, batch: Batch) -> bool:
        """Ranks have no `choice`, and need to know beforehand where the state will be."""
        known = all(map(has_gpu_code, self.metrics.kinds.values()))
        on_gpu = transfer.accelerator() is not None and transfer.off_host(batch.packed)
        return bool(known and on_gpu and self.options.choice and not self._choice.batches_seen)

    def _measure(self, batch: Batch) -> None:
        meter, choice = self._meter, self._choice
        self._batches, choice.batches_seen = self._batches + 1, choice.batches_seen + 1
        if choice.batches_seen < self._next_choice:
            self._inner.submit(batch)
            return
        between = meter.lap()
        with self._watching_the_gil():
            meter.lap()  # the watcher's start and end are no part of the loop
            self._inner.submit(batch)
            scoring = meter.lap()
        meter.lap()
        if not meter.started:  # the first batch warms up, and has no batch before it
            meter.started, meter.last = True, scoring.wall
            return
        meter.add(between, scoring)
        if meter.caller.wall + meter.scoring.wall >= _ENOUGH or meter.batches >= 30:
            self._choose(batch.packed.nbytes)
            self._meter, self._next_choice = choosing.Meter(), 2 * choice.batches_seen + 4

    @contextlib.contextmanager
    def _watching_the_gil(self) -> Iterator[None]:
        if self._meter.last < _WORTH_WATCHING:
            yield
            return
        done = threading.Event()
        arguments = threading.get_ident(), done
        watcher = threading.Thread(
            None, self._meter.watch_gil, "evalkit auto", arguments, daemon=True
        )
        try:
            watcher.start()
            yield
        finally:
            done.set()
            if watcher.ident is not None:
                watcher.join()

    def _choose(self, nbytes: int) -> None:
        choice = self._choice
        # A start is paid for once the batches so far would have paid for it, or the rest will.
        left = choice.expected - self._batches if choice.expected else 20
        batches = max(left, choice.batches_seen, 1)
        refused = ""
        for name, reason in choosing.ranked(
            self._meter, self.metrics, self.options.workers, nbytes, batches
        ):
            try:
                if name != "serial":
                    self._move_to(name)
            except EvalkitError as error:
                refused = f". {name!r} failed: {shortened(str(error).splitlines()[0], 200)}"
                self._can_move = False
            else:
                choice.strategy, choice.reason = name, reason + refused.removesuffix(".")
                return

    def _move_to(self, name: str) -> None:
        """Until the workers have the state, the serial metrics keep it."""
        serial, workers = self._inner, strategies()[name](self.metrics, self.options)
        assert isinstance(serial, Serial) and isinstance(workers, Dispatcher)
        with self._lock:
            try:
                workers.start()
                self._catch_up(workers)
                workers.resume(serial.state())
                self._inner, self._has_moved = workers, True
            except BaseException:
                self._inner = serial
                workers.stop(GRACE)
                raise

    def collect(self, purpose: Purpose) -> PartialResult:
        self._meter = choosing.Meter()  # the time until the next batch is not the loop's
        return self._inner.collect(purpose)

    def peek(self, deliver: Deliver) -> None:
        with self._lock:
            self._inner.peek(deliver)

    def poll(self) -> None:
        self._inner.poll()

    def reset(self) -> Self:
        self._inner = self._inner.reset()
        self._begin_epoch()
        return self

    def drain(self, timeout: float | None) -> bool:
        return self._inner.drain(timeout)

    def stop(self, grace: float, reason: str = "") -> bool:
        return self._inner.stop(grace, reason)
