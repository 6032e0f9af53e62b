"""Feeds batches to one set of metric copies. Every strategy scores through this class."""

import functools
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from evalkit.base.errors import BackgroundError
from evalkit.base.interrupts import interruptible
from evalkit.batches.fingerprints import fingerprint
from evalkit.metrics.composed import time_members
from evalkit.metrics.contract import (
    accepts,
    batch_index,
    borrows,
    can_merge,
    history_keepers,
    move_to,
)
from evalkit.timing.phases import COPIES, Phase
from evalkit.workers.cloning import clone
from evalkit.workers.failure import Failure
from evalkit.workers.packing import Packed, Uncopyable, copy_array, pack
from evalkit.workers.threads import Modes

# Why state is gathered. After "last" the metrics are not used again, so they need no copies.
Purpose: TypeAlias = Literal["peek", "compute", "last"]

_phase = functools.lru_cache(maxsize=4096)(Phase)


class Batch(NamedTuple):
    place: int  # in the serial order
    packed: Packed
    samples: int | None
    autocast: torch.dtype | None
    keywords: tuple[str, ...] = ()  # the names of the last arguments in `packed`


def add_samples(first: int | None, second: int | None) -> int | None:
    return None if first is None or second is None else first + second


@dataclass
class Partial:
    """What one or more scorers have so far."""

    states: dict[str, Any] = field(default_factory=dict)  # copies of the metrics that can merge
    scores: dict[str, Any] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)
    samples: int | None = 0
    batches: int = 0
    cost: float = 0.0  # seconds of work that gathering this took

    @classmethod
    def merged(cls, parts: Iterable["Partial"], purpose: Purpose) -> "Partial":
        """The parts as one. They are used up."""
        whole = cls()
        for part in parts:
            whole.scores |= part.scores
            whole.failures |= part.failures
            whole.samples = add_samples(whole.samples, part.samples)
            whole.batches += part.batches
            whole.cost += part.cost
            for name, state in part.states.items():
                if whole.states.setdefault(name, state) is not state:
                    whole._attempt(name, purpose, whole.states[name].merge, state)
        return whole

    def finished(self, purpose: Purpose) -> "Partial":
        """With every state turned into a score."""
        for name, state in self.states.items():
            if self.batches and name not in self.failures:
                self.score(name, state, purpose)
        self.states = {}
        return self

    def score(self, name: str, metric: Any, purpose: Purpose) -> None:
        value = self._attempt(name, purpose, metric.compute)
        if name not in self.failures:
            self.scores[name] = value

    def _attempt(self, name: str, purpose: Purpose, step: Any, *args: Any) -> Any:
        began = time.perf_counter()
        try:
            with _timed(name, purpose), Modes().applied():
                return step(*args)
        except Exception as error:  # a peek leaves it out, and `compute` raises it
            self.failures[name] = Failure.of(error)
            return None
        finally:
            self.cost += time.perf_counter() - began


def _timed(name: str, purpose: Purpose) -> AbstractContextManager[None]:
    return nullcontext() if purpose == "peek" else _phase("compute", name)


def _arguments(packed: Packed, shares_arrays: bool) -> Any:
    if shares_arrays and not packed.skeleton:  # plain tensors, so there is nothing to copy
        return packed.unpack()
    with COPIES:
        return (packed if shares_arrays else packed.map(copy_array)).unpack()


class MetricFailed(BackgroundError):
    """A metric's `update` raised."""


class CutShort(BackgroundError):
    """Only some of the metrics may have been given a batch."""

    @classmethod
    def at(cls, place: int) -> "CutShort":
        return cls(
            f"Batch {place} was interrupted half-way through its metrics. "
            "Call reset() and start again."
        )


class Scorer:
    def __init__(self, metrics: dict[str, Any], *, remote: bool = False) -> None:
        self.metrics = metrics
        self._remote = remote  # what it reports is pickled at once, which is copy enough
        self._used: set[str] = set()
        self._accepts = functools.cache(lambda name, key: accepts(metrics[name], key))
        self._computed: dict[str, Any] = {}  # the copies that gave the scores, until the next batch
        for name, metric in metrics.items():
            time_members(metric, name)
            if torch.cuda.is_initialized():  # its inputs are on the CPU, unless `gpu` moves both
                move_to(metric, torch.device("cpu"))
        self.reset()  # a template may have been used before

    def reset(self) -> None:
        self._used.clear()
        with Modes().applied():  # state made under inference_mode could not be updated elsewhere
            with interruptible():
                for metric in self.metrics.values():
                    metric.reset()
                while self._computed:  # its `compute` may keep something, like the best score yet
                    name, twin = self._computed.popitem()
                    twin.reset()
                    if fingerprint(twin) != fingerprint(self.metrics[name]):
                        self.metrics[name] = twin

    def score(self, names: tuple[str, ...], batch: Batch, yours: bool) -> dict[str, Any]:
        """Update `names`. Each gets a copy of the batch; if it is `yours`, the last gets it."""
        values = {}
        token = batch_index.set(batch.place)
        try:
            with Modes(cpu_autocast=batch.autocast).applied():
                for name in names:
                    metric = self.metrics[name]
                    shares = borrows(metric) or (yours and name == names[-1])
                    args = _arguments(batch.packed, shares)
                    args, kwargs = self._split(name, args, batch.keywords)
                    self._used.add(name)
                    self._computed.pop(name, None)
                    try:
                        with _phase("accumulate", name):
                            value = metric.update(*args, **kwargs)
                    except (Exception, SystemExit) as error:
                        context = f"The metric {name!r} failed on batch {batch.place}"
                        raise MetricFailed(Failure.of(error).message(context)) from error
                    if value is not None and value is not metric:
                        values[name] = value
        finally:
            batch_index.reset(token)
        return values

    def _split(self, name: str, values: Any, keywords: tuple[str, ...]) -> tuple[Any, Any]:
        """The positional arguments, and the keywords that this metric takes."""
        if not keywords:
            return values, {}
        named = zip(keywords, values[-len(keywords) :], strict=True)
        return values[: -len(keywords)], {k: v for k, v in named if self._accepts(name, k)}

    def report(self, purpose: Purpose) -> Partial:
        """Works on copies, since a metric's `compute` may change it."""
        part, began = Partial(), time.perf_counter()
        for name, metric in self.metrics.items():
            if name not in self._used:
                continue
            merges = can_merge(metric)
            in_place = purpose == "last" or (purpose == "compute" and history_keepers(metric))
            if not in_place and not (merges and self._remote):
                try:
                    with _timed(name, purpose):
                        metric = clone(metric, strict=purpose == "peek")
                except Uncopyable:  # a look at it could change it
                    continue
            if merges:
                part.states[name] = metric
            else:
                part.score(name, metric, purpose)
                if purpose == "compute" and name in part.scores:  # a reset must not empty them
                    part.scores[name] = pack(part.scores[name]).map(copy_array).unpack()
                    if not in_place:
                        self._computed[name] = metric
        part.cost = time.perf_counter() - began
        return part
