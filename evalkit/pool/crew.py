"""One generation of workers, each driven by a thread that takes tasks from the backlog."""

import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

from evalkit.base.errors import BackgroundError, EvalkitWarning
from evalkit.base.interrupts import Lock, interruptible, uninterrupted
from evalkit.pool.backend import Options
from evalkit.pool.backlog import Backlog, Gathering, Job, Task
from evalkit.pool.scorer import CutShort, Partial, Purpose, add_samples
from evalkit.workers.failure import Failure
from evalkit.workers.process import POLL, Relay
from evalkit.workers.threads import GRACE, join_all


class Worker(Protocol):
    name: str

    def begin(self) -> None:
        """Get ready. This and the next two run on the worker's driver thread."""

    def score(self, tasks: list[Task]) -> None: ...

    def report(self, purpose: Purpose | None) -> Partial: ...

    def whereabouts(self, driver: threading.Thread) -> tuple[int | None, str]:
        """The batch that it is on, and its stack."""

    def interrupt(self) -> None:
        """Make its driver return, if that can be done."""

    def close(self) -> None: ...


class Crew:
    """After the first failure it takes no more work, and is only good for closing."""

    def __init__(self, backlog: Backlog, options: Options) -> None:
        self.failure: BaseException | None = None
        self.relay = Relay()
        self._backlog, self._options = backlog, options
        self._workers: list[Worker] = []
        self._drivers: list[threading.Thread] = []
        # Taken directly: `with` on a Condition runs Python, where Ctrl-C would leave it locked.
        self._lock = lock = Lock()
        self._work, self._progress = threading.Condition(lock), threading.Condition(lock)
        self._busy_since: dict[int, float] = {}
        self._warned: dict[int, float] = {}
        self._undelivered: deque[Job] = deque()
        self._counts = Partial()
        self._bytes = 0
        self._closing = False

    def hire(self, worker: Worker) -> None:
        slot = len(self._workers)
        self._workers.append(worker)
        self._busy_since[slot] = time.monotonic()
        driver = threading.Thread(target=self._drive, args=(slot,), name=worker.name, daemon=True)
        self._drivers.append(driver)
        driver.start()

    # The calling thread's side.

    def has_room(self, nbytes: int) -> bool:
        return not self._bytes or self._bytes + nbytes <= self._options.max_bytes

    def is_idle(self) -> bool:
        return not self._backlog and not self._busy_since

    def submit(self, job: Job, samples: int | None) -> None:
        with self._lock:
            try:
                self._bytes += job.nbytes
                self._counts.samples = add_samples(self._counts.samples, samples)
                self._counts.batches += 1
                if self._options.on_batch is not None:
                    self._undelivered.append(job)
                self._backlog.add_job(job)
                self._work.notify_all()
            except BaseException:  # `uninterrupted` would cost more than all of the above
                self.failure = self.failure or CutShort.at(job.place)
                raise

    @uninterrupted()
    def gather(self, purpose: Purpose | None) -> "Future[Partial]":
        with self._lock:
            counts = Partial(samples=self._counts.samples, batches=self._counts.batches)
            gathering = Gathering(purpose, counts)
            self._backlog.add_gathering(gathering)
            self._work.notify_all()
        return gathering.future

    def forget(self) -> None:
        """Drop the work that no worker has begun, and the counts."""
        with self._lock:
            self._undelivered.clear()
            self._counts = Partial()
            self._settle(self._backlog.clear())

    def wait_until(self, done: Callable[[], bool], timeout: float | None = None) -> bool:
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            with uninterrupted(), self._lock:
                finished = done()
                left = POLL if deadline is None else min(POLL, deadline - time.monotonic())
                if not finished and left > 0 and self.failure is None:
                    self._progress.wait(left)
            with interruptible():
                self.attend()
            if finished or left <= 0:
                return finished

    def attend(self) -> None:
        self.relay.show()
        on_batch, undelivered = self._options.on_batch, self._undelivered
        while on_batch and undelivered and undelivered[0].done == undelivered[0].tasks:
            job = undelivered.popleft()
            on_batch(job.place, job.values)
        if self.failure is not None:
            raise self.failure
        if self._closing:
            raise BackgroundError("The pool was closed while this call was waiting for it.")
        if self._options.stall_after is not None:
            self._warn_of_stalls(self._options.stall_after)

    def _warn_of_stalls(self, limit: float) -> None:
        for slot, since in list(self._busy_since.items()):
            waited = time.monotonic() - since
            if waited > limit and self._warned.get(slot) != since:
                self._warned[slot] = since
                worker = self._workers[slot]
                place, stack = worker.whereabouts(self._drivers[slot])
                if place is not None:
                    warnings.warn(
                        f"{worker.name} has been on batch {place} for {waited:.1f} s. If that is "
                        f"normal, raise stall_after. It is here:\n{stack}",
                        EvalkitWarning,
                        stacklevel=2,
                    )

    def close(self, grace: float = GRACE) -> bool:
        with self._lock:
            self._closing = True
            self._backlog.clear()
            self._work.notify_all()
            self._progress.notify_all()
        for worker in self._workers:
            worker.interrupt()
        try:
            return join_all(self._drivers, grace)
        finally:
            for worker in self._workers:
                worker.close()
            self.relay.show()

    # The drivers' side.

    def _drive(self, slot: int) -> None:
        worker, seconds_each = self._workers[slot], 1.0
        try:
            worker.begin()
            while tasks := self._next(slot, seconds_each):
                began, work = time.perf_counter(), tasks[0].work
                if isinstance(work, Gathering):
                    self._answer(slot, work, worker.report(work.purpose))
                else:
                    worker.score(tasks)
                    seconds_each = (time.perf_counter() - began) / len(tasks) + 1e-9
                    self._settle(tasks)
                del tasks, work  # or an idle driver would keep its last batch alive
        except BaseException as error:
            if not isinstance(error, BackgroundError):
                error = Failure.of(error).error(f"{worker.name} failed")
            with self._lock:
                if self.failure is None and not self._closing:
                    self.failure = error
                self._backlog.clear()
                self._work.notify_all()
                self._progress.notify_all()

    def _next(self, slot: int, seconds_each: float) -> list[Task]:
        with self._lock:
            del self._busy_since[slot]
            self._progress.notify_all()
            while self.failure is None and not self._closing:
                if tasks := self._backlog.take(slot, seconds_each):
                    self._busy_since[slot] = time.monotonic()
                    return tasks
                self._work.wait()
        return []

    def _settle(self, tasks: Sequence[Task]) -> None:
        with self._lock:
            for job in (task.work for task in tasks if isinstance(task.work, Job)):
                job.done += 1
                if job.done == job.tasks:
                    self._bytes -= job.nbytes
                    if not job.kept:
                        job.release()
                    del job.load  # the batch goes, though its values may wait for delivery

    def _answer(self, slot: int, gathering: Gathering, part: Partial) -> None:
        with self._lock:
            gathering.parts[slot] = part
            if len(gathering.parts) < len(self._workers):
                return
        parts = [gathering.counts, *(part for _, part in sorted(gathering.parts.items()))]
        gathering.future.set_result(Partial.merged(parts, gathering.purpose or "peek"))
