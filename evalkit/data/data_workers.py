"""`DataWorkers`: several fetchers whose chunks come out in a fixed order."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch

from evalkit.base.checks import duration, one_of, whole_number
from evalkit.base.errors import InputError
from evalkit.base.system.interrupts import Lock, uninterrupted
from evalkit.data import fetchers
from evalkit.data.producer import END, Limits, Producer
from evalkit.data.regrouping import Regrouper
from evalkit.data.securing import secured
from evalkit.data.stats import FeedStats, Meter
from evalkit.workers import pickling
from evalkit.workers.processes import Child, ChildOutput
from evalkit.workers.threads import GRACE, join_all, threads_each


class DataWorkers:
    """Batches from `fetch(0)`, `fetch(1)`, ... up to the first None, fetched several at a time.

    Workers run ahead, so `fetch` may be called with numbers past the end. Each pass takes `fetch`,
    and all that it can reach, as it is when the pass begins.

    Loops that run at the same time share one pass, and each batch goes to one of them. The pass
    ends with the data or with the last of those loops, and the next loop begins a new one. To keep
    a late loop from doing that, share one `iter(source)`.

    Args:
        batch_size: Regroup the chunks into batches of this length, keeping the tail. A chunk is
            then a tensor, an array, or a tuple or dict of them and of lists of samples.
        name: What its lanes and log lines are called.
        strategy: "thread", or "process" for a `fetch` that holds the GIL. Each process has its own
            seeds for `random`, NumPy and torch, which follow from `torch.manual_seed`.
        queue_size: How many chunks each worker may be ahead by.
        max_bytes, stall_after, timeout: As for `prefetch`.
    """

    def __init__(
        self,
        fetch: Callable[[int], Any],
        workers: int = 2,
        batch_size: int | None = None,
        name: str = "val",
        *,
        strategy: str = "thread",
        queue_size: int = 2,
        max_bytes: int = Limits.max_bytes,
        stall_after: float | None = Limits.stall_after,
        timeout: float | None = None,
    ) -> None:
        if not callable(fetch):
            raise InputError(f"fetch must be a function from a number to a chunk, not {fetch!r}.")
        self.name = str(name)
        self._fetch, self._workers = fetch, whole_number("workers", workers)
        self._batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        self._processes = one_of("strategy", strategy, ("thread", "process")) == "process"
        limits = Limits(queue_size, max_bytes, stall_after, timeout)
        self._limits = dataclasses.replace(limits, max_bytes=max(1, max_bytes // self._workers))
        self._pass: _Pass | None = None
        self._lock = Lock()

    @property
    def stats(self) -> FeedStats:
        """Of the current pass, or else the last one."""
        return self._pass.meter.stats() if self._pass else FeedStats(self.name)

    def start(self) -> Self:
        """Begin to fetch, unless a pass is under way. Iterating does this by itself."""
        with self._lock:
            if self._pass is None or not self._pass.workers.running:
                self._pass = _Pass(self.name, self._batch_size)
                try:
                    pickled = (
                        pickling.for_new_child(self._fetch, "fetch") if self._processes else None
                    )
                    self._start_workers(self._pass, pickled)
                except BaseException:
                    self.stop()
                    raise
        return self

    @uninterrupted()
    def _start_workers(self, this: "_Pass", pickled: pickling.Pickled | None) -> None:
        count, workers = self._workers, this.workers
        if pickled is not None:
            seed = int(torch.randint(2**62, (), device="cpu"))  # from torch's, as in a DataLoader
        for worker in range(count):
            name, stack = f"{self.name} {worker}", None
            if pickled is not None:
                threads = threads_each(count)
                child = Child(
                    f"data worker {name}", fetchers.serve, pickled, workers.output, threads=threads
                )
                workers.children.append(child)
                chunks, stack = fetchers.in_process(child, seed, worker, count), child.stack
            else:
                chunks = map(secured, fetchers.on_thread(self._fetch, worker, count))
            workers.producers.append(Producer(name, chunks, self._limits, this.meter, stack=stack))
            workers.producers[-1].thread.start()

    def stop(self, timeout: float | None = GRACE) -> bool:
        """End the pass and free its buffers. Says whether every worker ended within `timeout`."""
        timeout = duration("timeout", timeout)
        return self._pass is None or self._pass.stop(timeout)

    def __iter__(self) -> Iterator[Any]:
        with self._lock:
            self.start()
            assert self._pass is not None
            return _Consumer(self._pass)

    def __enter__(self) -> Self:
        return self  # not started yet, as the data may change before the loop

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.stop()


class _Workers:
    """Kept apart from the pass, so that dropping the pass can still stop it."""

    def __init__(self, meter: Meter) -> None:
        self.producers: list[Producer] = []
        self.children: list[Child] = []
        self.output = ChildOutput()
        self.running = True
        self._meter = meter

    @uninterrupted()
    def stop(self, timeout: float | None) -> bool:
        threads = [producer.thread for producer in self.producers]
        was_running, self.running = self.running, False
        if not was_running:
            return not any(thread.is_alive() for thread in threads)
        for producer in self.producers:
            producer.cancel()
        for child in self.children:
            child.kill()
        self._meter.end()
        try:
            return join_all(threads, timeout)
        finally:
            for child in self.children:
                child.close()
            self.output.show()


class _Pass:
    def __init__(self, name: str, batch_size: int | None) -> None:
        self.meter = Meter(name)
        self.workers = _Workers(self.meter)
        self.consumers: set[int] = set()
        self._regrouper = Regrouper(batch_size) if batch_size else None
        self._next = 0
        self._ending: BaseException | None = None  # what every consumer gets from now on
        self._lock = Lock()
        weakref.finalize(self, self.workers.stop, GRACE)

    def stop(self, timeout: float | None = GRACE) -> bool:
        self._ending = self._ending or InputError(
            "These DataWorkers were stopped before the end of the data. Iterate again to restart."
        )
        self._regrouper = None
        return self.workers.stop(timeout)

    def next(self) -> Any:
        with self._lock:
            if self._ending is None:
                try:
                    batch, samples = self._batch()
                    self.meter.batches += 1
                    self.meter.samples += samples
                    return batch
                except BaseException as error:
                    self._ending = self._ending or error
                    self.stop()
        raise StopIteration if type(self._ending) is StopIteration else self._ending

    def _batch(self) -> tuple[Any, int]:
        regrouper = self._regrouper
        if self.meter.batches >= self.meter.next_look:
            self.meter.look(sum(producer.depth() for producer in self.workers.producers))
        while regrouper is None or not regrouper.full:
            try:
                chunk, samples = self.workers.producers[
                    self._next % len(self.workers.producers)
                ].get()
            except Exception as error:  # the producer raises it again, after the samples before it
                if regrouper is None or not regrouper.waiting or isinstance(error, TimeoutError):
                    raise
                break
            finally:
                self.workers.output.show()
            if chunk is END:
                if regrouper is None or not regrouper.waiting or not self.workers.running:
                    raise StopIteration
                break
            self._next += 1
            if regrouper is None:
                return chunk, samples
            regrouper.add(chunk, self._next - 1)
        return regrouper.take()


class _Consumer:
    """An iterator that several threads may share."""

    def __init__(self, this: _Pass) -> None:
        self._pass = this
        this.consumers.add(id(self))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._pass.next()

    def close(self) -> None:
        self._pass.consumers.discard(id(self))
        if not self._pass.consumers:
            self._pass.stop()

    __del__ = close
