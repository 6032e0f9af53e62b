"""Metrics wrapped so that they also give their rows, and their score without each block.

The metric inside gets the calls of a plain run: one `update` for each batch, and one `compute`.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from evalkit.base.scores import Detailed
from evalkit.batches.packing import copy_array, pack
from evalkit.evaluation.parts.blocks import Keys, divides
from evalkit.evaluation.parts.states import Dealt, States, Watched
from evalkit.metrics import (
    AUROC,
    AveragePrecision,
    Classification,
    Mean,
    cases,
    contract,
    leaves,
)
from evalkit.metrics.adapters import adapt
from evalkit.pool.history import attribute_of
from evalkit.pool.metric_set import MetricSet, is_builder
from evalkit.timing.phases import INTERVALS, SAMPLE_NOTES

_DEALT = (Classification, AUROC, AveragePrecision)
_GROWN = 1.05  # times a state's size after one batch

# Of the batch that is being scored: its samples' keys, and whether it can be taken apart.
_keys: ContextVar[tuple[bytes, bool]] = ContextVar("keys")
_peeking = ContextVar("peeking", default=False)


def wrapped(metrics: Any, intervals: bool) -> Any:
    def build() -> dict[str, Any]:
        return {name: Keyed(it, intervals) for name, it in MetricSet.of(metrics).templates.items()}

    return build if is_builder(metrics) else build()


class Wrapped(Mapping[str, Any]):
    """For a pool that lasts. It shows the user's metrics as they are whenever it is read."""

    def __init__(self, metrics: Any, intervals: bool) -> None:
        self._given = metrics() if is_builder(metrics) else metrics
        self._intervals, self._wrappers = intervals, dict[str, tuple[Any, Keyed]]()

    def __getitem__(self, name: str) -> Any:
        metric = dict(self._given.items())[name]
        if name not in self._wrappers or self._wrappers[name][0] is not metric:
            self._wrappers[name] = metric, Keyed(adapt(metric, name), self._intervals)
        return self._wrappers[name][1]

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._given.items())

    def __len__(self) -> int:
        return len(self._given)


@contextlib.contextmanager
def peeking() -> Iterator[None]:
    """A running score needs no intervals."""
    token = _peeking.set(True)
    try:
        yield
    finally:
        _peeking.reset(token)


class _Wrapper:
    _inner: Any
    _is_used = False

    def _parts(self) -> list[Any]:
        return [self._inner]

    def to(self, device: torch.device) -> None:
        contract.move_to(self._inner, device)

    @property
    def merge(self) -> Any:
        return self._merge_if_used if contract.can_merge(self._inner) else None

    def _merge_if_used(self, other: Any) -> None:
        """A pool tries merging empty copies, and must see no change but the metric's own."""
        if other._is_used:
            self._is_used = True
            self._merge(other)

    def _merge(self, other: Any) -> None:
        self._inner.merge(other._inner)


class Keyed(_Wrapper):
    """Around a whole metric. The last argument of `update` is the value for `_keys`."""

    _needs_no_copy = True  # it makes one if the metric needs it
    stands_for_given = True

    def __init__(self, metric: Any, intervals: bool) -> None:
        self.given = metric
        self._inner = leaves.replaced(metric, lambda leaf: Leaf(leaf, intervals))

    def reset(self) -> None:
        self._inner.reset()

    @property
    def shrink(self) -> Any:
        return _BesideTheKeys(shrink) if (shrink := contract.shrink_of(self._inner)) else None

    def update(self, *args: Any) -> Any:
        self._is_used = True
        token, args = _keys.set(args[-1]), args[:-1]
        try:
            if not contract.needs_no_copy(self.given):
                args = pack(args).map(copy_array).unpack()
            return self._inner.update(*args)
        finally:
            _keys.reset(token)

    def compute(self) -> Any:
        return self._inner.compute()


IN_THE_WRAPPER = attribute_of(Keyed, "given")


@dataclass(frozen=True)
class _BesideTheKeys:
    shrink: Callable[..., Any]

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        return *self.shrink(*args[:-1]), args[-1]


class Leaf(_Wrapper):
    """Around each metric that is no `Apply`."""

    def __init__(self, metric: Any, intervals: bool) -> None:
        self._inner, self._intervals = metric, intervals
        self._begin()

    def _begin(self) -> None:
        metric = self._inner
        self._rows: dict[int, cases.Rows] = {}  # by batch
        self._states: States | None = None
        self._first_size = 0  # of its state, in bytes
        if type(metric) in _DEALT:  # which costs little, so that cases alone pair every score
            self._states = Dealt(metric)
        elif self._intervals and contract.can_merge(metric) and not leaves.gives_only_means(metric):
            self._states = Watched(metric)

    def reset(self) -> None:
        self._inner.reset()
        self._begin()

    @property
    def shrink(self) -> Any:
        return contract.shrink_of(self._inner)

    def to(self, device: torch.device) -> None:
        if self._states is not None:
            self._states.to(device)
        super().to(device)

    def update(self, *args: Any) -> Any:
        self._is_used = True
        index, (data, splits) = contract.current_index(0), _keys.get()
        keys = np.frombuffer(data, np.int64)
        if self._states is not None:
            with SAMPLE_NOTES:
                self._states.before_update(index, keys if splits else None, args)
        value, rows = leaves.updated(self._inner, args)
        self._first_size = self._first_size or pack(self._inner).nbytes
        if rows is not None:
            self._keep(index, rows, keys, splits)
        return None if value is self._inner else value

    def _keep(self, index: int, rows: cases.Rows, keys: Keys, splits: bool) -> None:
        # There may be a row for each token or pixel, which is too much to keep.
        is_a_mean = type(self._inner) is Mean
        if rows.size == len(keys) or (not is_a_mean and leaves.gives_only_means(self._inner)):
            self._rows[index] = rows
        elif is_a_mean:
            self._rows[index] = rows.joined(len(keys) if splits and divides(keys, rows.size) else 1)

    def _merge(self, other: Any) -> None:
        if self._states is not None:
            self._states.merge(other._states)
        self._rows |= other._rows
        self._first_size = self._first_size or other._first_size
        super()._merge(other)

    def compute(self) -> Detailed:
        rows = {index: it.on_host() for index, it in self._rows.items()}
        if _peeking.get():
            return Detailed(self._inner.compute(), rows, None)
        with INTERVALS:
            found = self._states.left_out() if self._states else ({}, None)
            collects = pack(self._inner).nbytes > _GROWN * self._first_size
        score = self._inner.compute()  # last, as it may write a file
        left_out = self._states.checked(found, score) if self._states else None
        return Detailed(score, rows, left_out, collects)
