"""A thread that iterates a source into a queue that is bounded in items and in bytes.

Neither side can be left blocked. The producer waits only for a receipt, which `cancel` also sends.
The consumer waits only for an item, and the producer's last act is always to post one.
"""

import os
import queue
import threading
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

import torch

from evalkit.base.checks import duration, whole_number
from evalkit.base.errors import EvalkitWarning, InputError
from evalkit.data.stats import Meter, measure
from evalkit.timing.phases import DATA, LOADER_START, Wait
from evalkit.timing.recorder import tracing_lines
from evalkit.workers.processes import POLL
from evalkit.workers.threads import Modes, stack_of

END: Any = object()


@dataclass(frozen=True)
class Limits:
    queue_size: int
    max_bytes: int = 2**30
    stall_after: float | None = 60.0
    timeout: float | None = None

    def __post_init__(self) -> None:
        whole_number("queue_size", self.queue_size)
        whole_number("max_bytes", self.max_bytes)
        duration("stall_after", self.stall_after)
        duration("timeout", self.timeout)


class Producer:
    """One thread at a time may `get`. Any thread may `cancel`."""

    def __init__(
        self,
        name: str,
        source: Iterable[Any],
        limits: Limits,
        meter: Meter,
        *,
        stage: Callable[[Any], Any] | None = None,
        stack: Callable[[], str] | None = None,
    ) -> None:
        self._limits, self._meter, self._stage = limits, meter, stage
        self._items: queue.SimpleQueue[tuple[Any, int, Any]] = queue.SimpleQueue()
        self._receipts: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._cancelled = False
        self._owner = os.getpid()
        self._slot = len(meter.full_ns)
        meter.full_ns.append(0)
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        arguments = ([source], Modes.current(), device)
        self.thread = threading.Thread(target=self._run, args=arguments, name=name, daemon=True)
        self._stack = stack
        self._ended = False

    def depth(self) -> int:
        return max(0, self._items.qsize() - self._ended)

    def _run(self, sources: list[Iterable[Any]], modes: Modes, device: int | None) -> None:
        failure = None
        try:
            if device is not None:  # the current device is per thread, too
                torch.cuda.set_device(device)
            with modes.applied(), tracing_lines():
                with LOADER_START:
                    iterator = iter(sources.pop())
                try:
                    self._produce(iterator)
                finally:
                    if callable(close := getattr(iterator, "close", None)):
                        close()
                    del iterator  # a DataLoader's workers end with it
        except BaseException as error:
            failure = error
        if self._cancelled:
            self._drop_items()
        self._ended = True
        self._items.put((END, 0, failure))

    def _produce(self, iterator: Any) -> None:
        most_items, most_bytes = self._limits.queue_size, self._limits.max_bytes
        put, receipts, stage = self._items.put, self._receipts, self._stage
        items = held = 0
        while not self._cancelled:
            with DATA:
                item = next(iterator, END)
                if item is END:
                    return
                nbytes, samples = measure(item)
                if stage is not None:
                    item = stage(item)
            while items >= most_items or (items and held + nbytes > most_bytes):
                if receipts.empty():
                    began = perf_counter_ns()
                    with Wait.queue_full:
                        held -= receipts.get()
                    self._meter.full_ns[self._slot] += perf_counter_ns() - began
                else:
                    held -= receipts.get()
                items -= 1
                if self._cancelled:
                    return
            put((item, nbytes, samples))
            items, held, item = items + 1, held + nbytes, None

    def get(self) -> tuple[Any, int]:
        """The next item and its samples, or `END`. Raises what the source raised, in its turn."""
        item, nbytes, extra = self._wait() if self._items.empty() else self._items.get()
        if item is END:
            self._items.put((END, 0, extra))
            if extra is not None:
                raise extra
            return END, 0
        self._receipts.put(nbytes)
        return item, extra

    def _wait(self) -> tuple[Any, int, Any]:
        if os.getpid() != self._owner:
            raise InputError(
                "These batches are loaded by a thread of the parent process, which a forked child "
                "does not have. Create the prefetcher or DataWorkers in the child."
            )
        began, limits, patience = perf_counter_ns(), self._limits, self._limits.stall_after
        try:
            with Wait.empty:
                while True:
                    try:
                        return self._items.get(timeout=min(POLL, limits.timeout or POLL))
                    except queue.Empty:
                        waited = (perf_counter_ns() - began) / 1e9
                    if self._cancelled:
                        return END, 0, None
                    if patience is not None and waited > patience:
                        patience = None  # one warning is enough
                        warnings.warn(self._stalled(waited, "stall_after"), EvalkitWarning, 4)
                    if limits.timeout is not None and waited >= limits.timeout:
                        raise TimeoutError(self._stalled(waited, "timeout"))
        finally:
            self._meter.empty_ns += perf_counter_ns() - began

    def _stalled(self, waited: float, option: str) -> str:
        stack = self._stack() if self._stack else stack_of(self.thread)
        return (
            f"{self.thread.name} has given no batch for {waited:.1f} s. If that is normal, raise "
            f"{option}. It is here:\n{stack}"
        )

    def cancel(self) -> None:
        self._cancelled = True
        self._receipts.put(0)
        self._drop_items()
        self._items.put((END, 0, None))

    def _drop_items(self) -> None:
        try:
            while True:
                self._items.get_nowait()
        except queue.Empty:
            pass
