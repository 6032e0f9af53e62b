"""Feeds batches to one set of metric copies. Every strategy scores through this class."""

import functools
import time
from typing import Any

import torch

from evalkit.batches.cloning import clone
from evalkit.batches.fingerprints import fingerprint
from evalkit.batches.packing import Packed, Uncopyable, copy_array, pack
from evalkit.metrics import contract
from evalkit.metrics.composed import time_members
from evalkit.pool.messages import Batch, Message, MetricFailed, Purpose, Report, Resume
from evalkit.pool.partial_result import PartialResult, metric_phase, timed_compute
from evalkit.timing.phases import COPIES
from evalkit.workers.failure import Failure
from evalkit.workers.threads import Modes


def _arguments(packed: Packed, shares_arrays: bool) -> Any:
    if not packed.skeleton and shares_arrays:  # plain tensors, so there is nothing to copy
        return packed.leaves
    with COPIES:
        if not packed.skeleton:
            return list(map(copy_array, packed.leaves))
        return (packed if shares_arrays else packed.map(copy_array)).unpack()


class Scorer:
    def __init__(self, metrics: dict[str, Any], *, remote: bool = False) -> None:
        self.metrics = metrics
        self._remote = remote  # what it reports is pickled at once, which is copy enough
        self._used: set[str] = set()
        self._accepts = functools.cache(lambda name, key: contract.accepts(metrics[name], key))
        self._computed: dict[str, Any] = {}  # the copies that gave the scores, until the next batch
        self._phases = {name: metric_phase("accumulate", name) for name in metrics}
        self._need_no_copy = {name for name, it in metrics.items() if contract.needs_no_copy(it)}
        for name, metric in metrics.items():
            time_members(metric, name)
            if torch.cuda.is_initialized():  # its inputs are on the CPU, unless `gpu` moves both
                contract.move_to(metric, torch.device("cpu"))
        self.reset()  # a template may have been used before

    def answer(self, message: Message) -> PartialResult:
        if isinstance(message, Report):
            return self.report(message.purpose)
        if isinstance(message, Resume):
            self.metrics.update(message.metrics)
            self._used.update(message.metrics)
        else:
            self.reset()
        return PartialResult()

    def reset(self) -> None:
        self._used.clear()
        with Modes().applied():  # state made under inference_mode could not be updated elsewhere
            for metric in self.metrics.values():
                metric.reset()
            while self._computed:  # its `compute` may keep something, like the best score yet
                name, twin = self._computed.popitem()
                twin.reset()
                if fingerprint(twin) != fingerprint(self.metrics[name]):
                    self.metrics[name] = twin

    def score(self, names: tuple[str, ...], batch: Batch, may_keep: bool) -> dict[str, Any]:
        """Update `names` with copies of the batch. With `may_keep`, the last gets the original."""
        if not Modes.are_for_scoring(batch.autocast):
            with Modes(cpu_autocast=batch.autocast).applied():
                return self._score(names, batch, may_keep)
        return self._score(names, batch, may_keep)

    def _score(self, names: tuple[str, ...], batch: Batch, may_keep: bool) -> dict[str, Any]:
        values = {}
        token = contract.batch_index.set(batch.number)
        try:
            for name in names:
                metric = self.metrics[name]
                kwargs: dict[str, Any] = {}
                shares = name in self._need_no_copy or (may_keep and name == names[-1])
                args = _arguments(batch.packed, shares)
                if batch.is_shrunk:
                    args = args[name]
                if batch.keywords:
                    args, kwargs = self._split(name, args, batch.keywords)
                self._used.add(name)
                self._computed.pop(name, None)
                try:
                    with self._phases[name]:
                        value = metric.update(*args, **kwargs)
                except (Exception, SystemExit) as error:
                    context = f"The metric {name!r} failed on batch {batch.number}"
                    failed = MetricFailed(Failure.of(error).message(context))
                    failed.metric = name
                    raise failed from error
                if value is not None and value is not metric:
                    values[name] = value
        finally:
            contract.batch_index.reset(token)
        return values

    def _split(self, name: str, values: Any, keywords: tuple[str, ...]) -> tuple[Any, Any]:
        """The positional arguments, and the keywords that this metric takes."""
        named = zip(keywords, values[-len(keywords) :], strict=True)
        return values[: -len(keywords)], {k: v for k, v in named if self._accepts(name, k)}

    def report(self, purpose: Purpose) -> PartialResult:
        """Works on copies, since a metric's `compute` may change it."""
        part, began = PartialResult(), time.perf_counter()
        for name, metric in self.metrics.items():
            if name not in self._used:
                continue
            merges = contract.can_merge(metric)
            in_place = purpose == "last" or (
                purpose == "compute" and contract.history_keepers(metric)
            )
            if not in_place and not (merges and self._remote):
                try:
                    with timed_compute(name, purpose):
                        metric = clone(metric, strict=purpose == "peek")
                # Skip it: compute() on the original could change its state.
                except Uncopyable:
                    continue
            if merges:
                part.states[name] = metric
            else:
                part.score(name, metric, purpose)
                # Copy the scores, as they may share memory with state that reset() clears.
                if purpose == "compute" and name in part.scores:
                    part.scores[name] = pack(part.scores[name]).map(copy_array).unpack()
                    if not in_place:
                        self._computed[name] = metric
        part.cost = time.perf_counter() - began
        return part
