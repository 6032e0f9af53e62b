"""What the thread and process strategies share: a backlog, and a driver thread for each worker."""

import contextlib
import threading
import time
import warnings
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Protocol, Self

import torch

from evalkit.base.errors import BackgroundError, EvalkitWarning
from evalkit.base.system.interrupts import Lock, uninterrupted
from evalkit.base.system.machine import default_workers, usable_cores
from evalkit.batches.packing import Packed
from evalkit.batches.transfer import snapshot_to_host
from evalkit.pool.messages import Batch, BatchInterrupted, Message, Purpose, Report, Resume, Take
from evalkit.pool.metric_set import MetricSet
from evalkit.pool.partial_result import PartialResult, add_samples
from evalkit.pool.strategies.backlog import Backlog, Job, Request
from evalkit.pool.strategies.strategy import Deliver, Options, Strategy
from evalkit.timing.phases import HAND_OVER, Wait
from evalkit.workers.failure import Failure
from evalkit.workers.processes import POLL, ChildOutput
from evalkit.workers.threads import GRACE, Signal, join_all

_JOB_BYTES = 1024  # what a batch costs beyond its arrays, so that tiny ones are bounded too
# Waking a worker costs more than a tiny batch does. So after such batches a driver naps, and then
# takes all that have come as one group. A request or a larger batch wakes it.
_TINY_BYTES, _TINY_SECONDS, _NAP = 1 << 16, 0.001, 0.01


class Worker(Protocol):
    name: str

    def begin(self) -> None:
        """Get ready. This and the next two run on the worker's driver thread."""

    def score(self, names: tuple[str, ...], jobs: list[Job]) -> None: ...

    def answer(self, message: Message) -> PartialResult: ...

    def position(self, driver: threading.Thread) -> tuple[int | None, str]:
        """The batch that it is on, and its stack."""

    def interrupt(self) -> None:
        """Make its driver return, if that can be done."""


class Dispatcher(Strategy):
    """After a failure it takes no more work, and `reset` gives a new one."""

    has_workers = True

    def __init__(self, metrics: MetricSet, options: Options) -> None:
        super().__init__(metrics, options)
        self.workers = options.workers or default_workers(usable_cores())
        if not metrics.mergeable:
            self.workers = min(self.workers, len(metrics.in_order))
        owned = [metrics.in_order[slot :: self.workers] for slot in range(self.workers)]
        self._metrics_of = [metrics.only((*metrics.mergeable, *own)) for own in owned]
        self._backlog = Backlog(metrics.mergeable, owned)
        self._output = ChildOutput()
        self._resources = contextlib.ExitStack()  # closed once the drivers have ended
        self._drivers: list[tuple[Worker, threading.Thread]] = []
        # Taken directly: `with` on a Condition runs Python, where Ctrl-C would leave it locked.
        self._lock = Lock()
        self._work, self._progress = threading.Condition(self._lock), Signal()
        self._busy_since: dict[int, float] = {}
        self._warned: dict[int, float] = {}
        self._undelivered: deque[Job] = deque()
        self._counts = PartialResult()
        self._bytes = self._napping = 0
        self._running = self._stopped = False

    @abstractmethod
    def _new_worker(self, slot: int, name: str) -> Worker:
        """Runs with Ctrl-C held. Whatever has to be closed goes on `_resources`."""

    def _job(self, batch: Batch, nbytes: int) -> Job:
        """Copy the batch."""
        if batch.tiny_size and not torch.is_inference_mode_enabled():
            copy = batch.with_arguments(Packed(b"", [it.clone() for it in batch.packed.leaves]))
            return Job(batch.number, nbytes, lambda: copy)
        packed, ready = snapshot_to_host(batch.packed)
        snapshot = batch.with_arguments(packed)

        def load() -> Batch:
            ready()
            return snapshot

        return Job(batch.number, nbytes, load, pinned=bool(ready.events))

    # The calling thread's side.

    def start(self) -> None:
        if self._running:
            return
        try:
            with Wait.start:
                self._start_workers()
                self._wait_until(self.is_idle)
        except BaseException:
            self.stop(GRACE)
            raise

    @uninterrupted()
    def _start_workers(self) -> None:
        self._running = True
        for slot in range(self.workers):
            worker = self._new_worker(slot, f"{self.options.lane} {slot}")
            arguments = (slot, worker)
            driver = threading.Thread(None, self._drive, worker.name, arguments, daemon=True)
            self._drivers.append((worker, driver))
            self._busy_since[slot] = time.monotonic()
            driver.start()

    def is_idle(self) -> bool:
        with self._lock:
            return not self._backlog and not self._busy_since

    def _has_room(self, nbytes: int) -> bool:
        return not self._bytes or self._bytes + nbytes <= self.options.max_bytes

    def submit(self, batch: Batch) -> None:
        nbytes = (batch.tiny_size or batch.packed.nbytes) + _JOB_BYTES
        if not self._has_room(nbytes):  # before the copy, which would itself break the bound
            with Wait.full:
                with self._lock:
                    self._work.notify_all()  # a driver may be napping
                self._wait_until(lambda: self._has_room(nbytes))
        with HAND_OVER:
            job = self._job(batch, nbytes)
            with self._lock:
                try:
                    self._bytes += nbytes
                    self._counts.samples = add_samples(self._counts.samples, batch.samples)
                    self._counts.batches += 1
                    if self.options.on_batch is not None:
                        self._undelivered.append(job)
                    self._backlog.add_job(job)
                    if not (self._napping and job.nbytes < _TINY_BYTES):
                        self._work.notify_all()
                # Holding Ctrl-C back for each batch is too slow, so record a failure.
                except BaseException:
                    self.failure = self.failure or BatchInterrupted.at(job.number)
                    raise

    @uninterrupted()
    def _request(self, message: Message, deliver: Deliver) -> None:
        with self._lock:
            counts = PartialResult(samples=self._counts.samples, batches=self._counts.batches)
            self._backlog.add_request(Request(message, counts, deliver))
            self._work.notify_all()

    def _tell(self, message: Take) -> None:
        """No one waits for it, since the workers get to it before any later batch."""
        self._request(message, lambda _: None)

    def _ask(self, message: Message) -> PartialResult:
        answers: list[PartialResult] = []
        self._request(message, answers.append)
        with Wait.drain:
            self._wait_until(lambda: bool(answers))
        return answers[0]

    def resume(self, state: Resume) -> None:
        """Go on from another strategy's state, before any batch of this epoch."""
        self._ask(state)
        with self._lock:
            self._counts = PartialResult(samples=state.samples, batches=state.batches)

    def peek(self, deliver: Deliver) -> None:
        self._request(Report("peek"), deliver)

    def collect(self, purpose: Purpose) -> PartialResult:
        return self._ask(Report(purpose))

    def _wait_until(self, done: Callable[[], bool], timeout: float | None = None) -> bool:
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            finished = done()
            self.poll()
            left = POLL if deadline is None else min(POLL, deadline - time.monotonic())
            if finished or left <= 0:
                return finished
            self._progress.wait(left)

    def poll(self) -> None:
        self._output.show()
        on_batch, undelivered = self.options.on_batch, self._undelivered
        while on_batch and undelivered and undelivered[0].done == undelivered[0].readers:
            job = undelivered.popleft()
            on_batch(job.number, job.values)
        super().poll()
        if not self._running:
            raise BackgroundError(
                "The workers are not running: the pool was closed, or reset() was interrupted. If "
                "it is still open, call reset()."
            )
        if self.options.stall_after is not None:
            self._warn_of_stalls(self.options.stall_after)

    def _warn_of_stalls(self, limit: float) -> None:
        for slot, since in list(self._busy_since.items()):
            waited = time.monotonic() - since
            if waited > limit and self._warned.get(slot) != since:
                self._warned[slot] = since
                worker, driver = self._drivers[slot]
                index, stack = worker.position(driver)
                if index is not None:
                    warnings.warn(
                        f"{worker.name} has been on batch {index} for {waited:.1f} s. If that is "
                        f"normal, raise stall_after. It is here:\n{stack}",
                        EvalkitWarning,
                        stacklevel=2,
                    )

    def reset(self) -> Self:
        try:
            with self._lock:
                self._undelivered.clear()
                self._counts = PartialResult()
                self._settle(self._backlog.clear(but_for=Take))
            with contextlib.suppress(BackgroundError), Wait.drain:
                if self._wait_until(self.is_idle, GRACE):
                    return self
        except BaseException:  # some metrics may still hold the last epoch
            self.stop(GRACE)
            raise
        self.stop(GRACE)
        return type(self)(self.metrics, self.options)

    def drain(self, timeout: float | None) -> bool:
        with contextlib.suppress(BackgroundError):  # it stays in `failure`
            with contextlib.nullcontext() if self.is_idle() else Wait.drain:
                return self._wait_until(self.is_idle, timeout)
        return True

    @uninterrupted()
    def stop(self, grace: float, reason: str = "") -> bool:
        with self._lock:
            if self._stopped:
                return True
            self._running, self._stopped = False, True
            self._drop_work()
        with Wait.stop, self._resources:
            self._resources.callback(self._output.show)
            for worker, _ in self._drivers:
                worker.interrupt()
            return join_all((driver for _, driver in self._drivers), grace)

    def _drop_work(self) -> None:
        self._backlog.clear()
        self._work.notify_all()
        self._progress.send()

    # The drivers' side.

    def _drive(self, slot: int, worker: Worker) -> None:
        seconds_each = 1.0
        try:
            worker.begin()
            while work := self._next(slot, seconds_each):
                if isinstance(work, Request):
                    self._answered(slot, work, worker.answer(self._for(slot, work.message)))
                else:
                    began = time.perf_counter()
                    worker.score(*work)
                    seconds_each = (time.perf_counter() - began) / len(work[1]) + 1e-9
                    self._settle(work[1])
                del work  # or an idle driver would keep its last batch alive
        except BaseException as error:
            if not isinstance(error, BackgroundError):
                error = Failure.of(error).error(f"{worker.name} failed")
            with self._lock:
                if self.failure is None and not self._stopped:
                    self.failure = error
                self._drop_work()

    def _for(self, slot: int, message: Message) -> Message:
        """That worker's part. A metric's state goes to one worker, and its history to all."""
        if isinstance(message, Report):
            return message
        own = self._metrics_of[slot]
        if isinstance(message, Take):
            history = {name: it for name, it in message.history.items() if name in own.templates}
            return Take(message.metrics[slot], history, message.resets)
        names = own.in_order if slot else tuple(own.templates)
        return message._replace(metrics={name: message.metrics[name] for name in names})

    def _next(
        self, slot: int, seconds_each: float
    ) -> tuple[tuple[str, ...], list[Job]] | Request | None:
        with self._lock:
            del self._busy_since[slot]
            self._progress.send()
            if seconds_each < _TINY_SECONDS and self._backlog.has_only_a_few_jobs():
                self._napping += 1
                self._work.wait(_NAP)
                self._napping -= 1
                if self._backlog:  # what came meanwhile may be for another worker
                    self._work.notify_all()
            while self.failure is None and not self._stopped:
                if work := self._backlog.take(slot, seconds_each):
                    self._busy_since[slot] = time.monotonic()
                    return work
                self._work.wait()
        return None

    def _settle(self, jobs: list[Job]) -> None:
        with self._lock:
            for job in jobs:
                job.done += 1
                if job.done == job.readers:
                    self._bytes -= job.nbytes
                    if not job.kept:
                        job.release()
                    del job.load  # the batch goes, though its values may wait for delivery

    def _answered(self, slot: int, request: Request, part: PartialResult) -> None:
        with self._lock:
            request.answers[slot] = part
            if len(request.answers) < self.workers:
                return
        parts = [request.counts, *(part for _, part in sorted(request.answers.items()))]
        purpose = request.message.purpose if isinstance(request.message, Report) else "peek"
        request.deliver(PartialResult.merged(parts, purpose))
