"""`prefetch`: any iterable, a few items ahead, on a thread."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, Self, TypeVar, cast

import torch

from evalkit.base.checks import whole_number
from evalkit.base.errors import InputError
from evalkit.base.loader_wrappers import Passthrough
from evalkit.base.system.interrupts import uninterrupted
from evalkit.batches.transfer import Ready, checked_device, send_to_device
from evalkit.data.loaders import length_of
from evalkit.data.producer import END, Limits, Producer
from evalkit.data.securing import may_refill, secured
from evalkit.data.stats import FeedStats, Meter
from evalkit.workers.threads import GRACE, join_all

T = TypeVar("T")
Stage = Callable[[Any], tuple[Any, Ready]]


def prefetch(
    iterable: Iterable[T],
    queue_size: int = 2,
    device: torch.device | str | None = None,
    *,
    max_bytes: int = Limits.max_bytes,
    stall_after: float | None = Limits.stall_after,
    timeout: float | None = None,
) -> "Prefetcher[T]":
    """The items of `iterable`, in order, built on a thread while you use the earlier ones.

    At most `queue_size` items and `max_bytes` wait, besides the one being built. With `device`,
    their tensors arrive there. A source that gives nothing for `stall_after` seconds gets a
    warning with its stack, and after `timeout` seconds a TimeoutError.

    - The source runs under your grad mode, and its attributes can be read and set through this.
    - Each loop is a new pass, and `with` is optional. Inside `with`, a one-shot iterator goes on
      after a `break`.
    - The source may refill one buffer. Its arrays are copied, unless they come from a list or are a
      DataLoader's own.
    - `stats` says who waited for whom. The logger "evalkit.feeding" gets the same, at INFO.
    """
    limits = Limits(queue_size, max_bytes, stall_after, timeout)
    if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
        raise InputError(f"prefetch() needs an iterable, not a {type(iterable).__name__}.")
    stage = None
    if (copies := may_refill(iterable)) or device is not None:
        target = None if device is None else checked_device(device)
        stage = functools.partial(_staged, copies=copies, device=target)
    return (SizedPrefetcher if isinstance(iterable, Sized) else Prefetcher)(iterable, limits, stage)


def _staged(item: Any, copies: bool, device: torch.device | None) -> tuple[Any, Ready]:
    item = secured(item) if copies else item
    return (item, lambda: None) if device is None else send_to_device(item, device)


class _Pass:
    def __init__(self, source: Iterable[Any], limits: Limits, stage: Stage | None) -> None:
        self.meter = Meter("prefetch")
        self.producer = Producer("prefetch", source, limits, self.meter, stage=stage)
        self.ending = weakref.finalize(self, _stop, self.producer, self.meter)  # also run at exit
        self.exhausted = False

    @uninterrupted()
    def start(self) -> None:
        if self.producer.thread.ident is None:
            self.producer.thread.start()

    @uninterrupted()
    def stop(self) -> None:
        self.ending()


def _stop(producer: Producer, meter: Meter) -> None:
    producer.cancel()
    meter.end()
    join_all([producer.thread], GRACE)


class Prefetcher(Passthrough[T]):
    """Each iteration is a new pass, whose thread ends when the loop does, however that ends."""

    __slots__ = ("_entered", "_limits", "_pass", "_stage")

    def __init__(self, source: Iterable[T], limits: Limits, stage: Stage | None) -> None:
        super().__init__(source)
        self._limits, self._stage = limits, stage
        self._pass: _Pass | None = None
        self._entered = False

    @property
    def stats(self) -> FeedStats:
        """Of the current pass, or else the last one."""
        return self._pass.meter.stats() if self._pass else FeedStats("prefetch")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._wrapped, self._limits, self._stage)

    def _iterate_over(self, source: Iterable[T]) -> Iterator[T]:
        one_shot = source is self._wrapped and isinstance(source, Iterator)
        this = self._pass
        if this is None or this.exhausted or not one_shot:
            self.close()
            this = self._pass = _Pass(source, self._limits, self._stage)
        try:
            this.start()
            yield from self._consume(this)
        finally:
            # What was read ahead from an iterator cannot be read again, so `with` holds on to it.
            if this.exhausted or not (one_shot and self._entered):
                this.stop()

    def _consume(self, this: _Pass) -> Iterator[T]:
        meter, producer, staged = this.meter, this.producer, self._stage is not None
        while True:
            if meter.batches >= meter.next_look:
                meter.look(producer.depth())
            item, samples = producer.get()
            if item is END:
                break
            meter.batches += 1
            meter.samples += samples
            if staged:
                item, ready = item
                ready()
            yield item
        if not this.ending.alive:
            raise InputError(
                "This pass was stopped before its end: prefetch was closed or iterated anew. To "
                "go on with an iterator after a `break`, stay inside `with prefetch(...)`."
            )
        this.exhausted = True

    def close(self) -> None:
        """Stop the current pass and close its iterator."""
        if self._pass is not None:
            self._pass.stop()

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._entered = False
        self.close()


class SizedPrefetcher(Prefetcher[T]):
    def __len__(self) -> int:
        return len(cast(Sized, self._wrapped))


def replay(batches: Iterable[T], *, times: int | None = None) -> list[T]:
    """The first batch, loaded now, as many `times` as there are batches.

    Time a run on it against the real one. Its scores mean nothing.
    """
    count = length_of(batches) if times is None else whole_number("times", times)
    if count is None:
        raise InputError(
            "These batches have no length. Say how many there are: replay(b, times=50)."
        )
    for first in batches:
        return [first] * count
    raise InputError("There is no batch to replay. Check that the loader is not empty or used up.")
