"""Feeds batches to one set of metric copies. Every strategy scores through this class."""

import functools
import time
from collections.abc import Container, Mapping
from typing import Any

import torch

from evalkit.base.errors import InputError
from evalkit.base.system.interrupts import on_main_thread
from evalkit.batches.cloning import clone
from evalkit.batches.packing import Packed, Uncopyable, copy_array, pack
from evalkit.metrics import contract
from evalkit.metrics.composed import time_members
from evalkit.pool.history import History, Outline, Path, changes, outline, overlap, with_history
from evalkit.pool.messages import (
    Batch,
    BatchRefused,
    Message,
    MetricFailed,
    Purpose,
    Report,
    Resume,
    Take,
)
from evalkit.pool.partial_result import (
    PartialResult,
    changes_between,
    emptied,
    metric_phase,
    sendable,
    timed_compute,
)
from evalkit.timing.phases import COPIES
from evalkit.workers.failure import Failure
from evalkit.workers.threads import Modes, are_for_scoring

_clone = torch.Tensor.clone


def _arguments(packed: Packed, shares_arrays: bool) -> Any:
    if not packed.skeleton and shares_arrays:  # plain tensors, so there is nothing to copy
        return packed.leaves
    with COPIES:
        if not packed.skeleton:
            return list(map(copy_array, packed.leaves))
        return (packed if shares_arrays else packed.map(copy_array)).unpack()


def _prepared(metric: Any, name: str) -> Any:
    time_members(metric, name)
    if torch.cuda.is_initialized():  # its inputs are on the CPU, unless `gpu` moves both
        contract.move_to(metric, torch.device("cpu"))
    return metric


def _paths(history: History) -> set[Path]:
    return {change.path for change in history}


def _may_remember(metric: Any) -> bool:
    """Of the mergeable metrics, the built-ins and other libraries' own are known not to."""
    module = type(metric).__module__
    is_built_in = module.startswith("evalkit.metrics.") and contract.needs_no_copy(metric)
    return not (is_built_in or module.startswith("evalkit.metrics.adapters."))


class Scorer:
    """Its first message must be a `Take`, which resets the metrics."""

    def __init__(
        self, metrics: dict[str, Any], *, originals: Container[str] = (), remote: bool = False
    ) -> None:
        self.metrics: dict[str, Any] = {}
        self.taken: dict[str, Outline] = {}  # of each copy, before it was used
        self._set_by_reset: dict[str, set[Path]] = {}
        self._originals = originals  # no copies, so they are used just as a plain loop would
        self._remote = remote  # what it reports is pickled at once, which is copy enough
        self._used: set[str] = set()
        self._accepts = functools.cache(lambda name, key: contract.accepts(self.metrics[name], key))
        self._computed: dict[str, Any] = {}  # the copies that gave the scores, until a `Take`
        self._phases = {name: metric_phase("accumulate", name) for name in metrics}
        self._need_no_copy = {name for name, it in metrics.items() if contract.needs_no_copy(it)}
        for name, metric in metrics.items():
            self.metrics[name] = _prepared(metric, name)
            if name not in originals:
                self.taken[name] = outline(metric)

    def answer(self, message: Message) -> PartialResult:
        if isinstance(message, Report):
            return self.report(message.purpose)
        if isinstance(message, Resume):
            self.metrics.update(message.metrics)
            self.taken.update({name: message.taken[name] for name in message.metrics})
            self._used.update(message.metrics)
        else:
            self.take(message)
        return PartialResult()

    def take(self, message: Take) -> None:
        metrics = {k: _prepared(it, k) for k, it in message.metrics.items() if k in self.taken}
        with Modes().applied():  # state made under inference_mode could not be updated elsewhere
            if message.resets:
                self._begin_epoch(metrics, message)
            else:
                self._keep_what_compute_left(message.history)
                for name, metric in metrics.items():
                    self._go_on(name, metric)

    def _begin_epoch(self, new: dict[str, Any], message: Take) -> None:
        self.metrics |= self._computed  # a `compute` may keep something, like the best score yet
        self._computed.clear()
        self._used.clear()
        for name, metric in new.items():
            taken, history = outline(metric), message.history.get(name)
            if history is None:
                history = changes(self.taken[name], self.metrics[name])
            with_history(metric, clone(history, strict=False))
            self.metrics[name], self.taken[name] = metric, taken
            self._set_by_reset.pop(name, None)
        for metric in [*self.metrics.values()] * message.resets:
            metric.reset()
        for name in self.taken.keys() - self._set_by_reset.keys():
            self._set_by_reset[name] = _paths(changes(self.taken[name], self.metrics[name]))

    def _keep_what_compute_left(self, merged: Mapping[str, History]) -> None:
        """As the epoch goes on, that is only what a `reset` would not clear."""
        left = dict(clone(merged, strict=False))
        while self._computed:
            name, twin = self._computed.popitem()
            if changes_between(self.metrics[name], twin):
                left[name] = changes_between(emptied(self.metrics[name]), emptied(twin))
        for name, history in left.items():
            with_history(self.metrics[name], history, overrule=True)

    def _go_on(self, name: str, metric: Any) -> None:
        """Move the batches so far to a new copy, unless the user feeds their own object too."""
        old, taken = self.taken[name], outline(metric)
        so_far, ours = changes(old, self.metrics[name]), self._set_by_reset[name]
        if overlap(_paths(changes(old, metric)), ours | _paths(so_far)):
            return
        if contract.can_merge(metric):  # this worker may have had no batch that would show it
            metric.reset()
            ours |= _paths(changes(taken, metric))
        self.metrics[name], self.taken[name] = with_history(metric, so_far, overrule=True), taken

    def score(self, names: tuple[str, ...], batch: Batch, may_keep: bool) -> dict[str, Any]:
        """Update `names` with copies of the batch. With `may_keep`, the last gets the original."""
        if not are_for_scoring(batch.autocast):
            with Modes(cpu_autocast=batch.autocast).applied():
                return self.score(names, batch, may_keep)
        values = {}
        token = contract.batch_index.set(batch.number)
        try:
            for name in names:
                metric = self.metrics[name]
                kwargs: dict[str, Any] = {}
                args: Any
                shares = name in self._need_no_copy or (may_keep and name == names[-1])
                if batch.tiny_size:  # copied in the metric's own span, as that takes no time
                    args = batch.packed.leaves if shares else map(_clone, batch.packed.leaves)
                else:
                    args = _arguments(batch.packed, shares)
                if batch.is_shrunk:
                    args = args[name]
                if batch.keywords:
                    args, kwargs = self._split(name, args, batch.keywords)
                self._used.add(name)
                try:
                    with self._phases[name]:
                        value = metric.update(*args, **kwargs)
                except (Exception, SystemExit) as error:
                    if isinstance(error, SystemExit) and on_main_thread() and not self._remote:
                        raise  # as from a handler of SIGTERM
                    context = f"The metric {name!r} failed on batch {batch.number}"
                    kind = BatchRefused if isinstance(error, InputError) else MetricFailed
                    failed = kind(Failure.of(error).message(context))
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
            in_place = purpose in ("last", "hand on") or (
                purpose == "compute"
                and (name in self._originals or contract.history_keepers(metric))
            )
            taken = self.taken.get(name) if purpose in ("compute", "hand on") else None
            if not in_place and not (merges and self._remote):
                try:
                    with timed_compute(name, purpose):
                        metric = clone(metric, strict=purpose == "peek")
                # Skip it: compute() on the original could change its state.
                except Uncopyable:
                    continue
            if merges:
                part.states[name] = metric
                if taken is not None and _may_remember(metric):
                    part.taken[name] = taken
            else:
                part.score(name, metric, purpose)
                # Copy the scores, as they may share memory with state that reset() clears.
                if purpose == "compute" and name in part.scores:
                    part.scores[name] = pack(part.scores[name]).map(copy_array).unpack()
                    if not in_place:
                        self._computed[name] = metric
                if taken is not None and name in part.scores:
                    part.history[name] = changes(taken, metric)
        if self._remote:
            part.history = sendable(part.history)
        part.cost = time.perf_counter() - began
        return part
