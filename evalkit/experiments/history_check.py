"""Refuses a metric that should remember earlier epochs, where each `evaluate` would forget them."""

import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from evalkit.base.errors import InputError
from evalkit.metrics.contract import history_keepers
from evalkit.pool.evaluator import AsyncEvaluator
from evalkit.pool.metric_set import MetricSet, is_builder

# By id, as `==` on a torchmetrics metric builds another metric.
_scored: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_ignored = ContextVar("ignored", default=False)


@contextlib.contextmanager
def checked(metrics: Any) -> Iterator[None]:
    """Around one `evaluate`. A builder makes new metrics, and a pool keeps its own."""
    keepers = {}
    if not (_ignored.get() or is_builder(metrics) or isinstance(metrics, AsyncEvaluator)):
        for name, metric in MetricSet.of(metrics).templates.items():
            for keeper in history_keepers(metric):
                if id(keeper) in _scored:
                    raise InputError(
                        f"The metric {name!r} has a {type(keeper).__name__}, which remembers "
                        "earlier epochs, but each evaluate() starts from a new copy. Create "
                        "evalkit.AsyncEvaluator(metrics) once, and pass that in every epoch."
                    )
                keepers[id(keeper)] = keeper
    yield
    _scored.update(keepers)


@contextlib.contextmanager
def ignored() -> Iterator[None]:
    """For runs that repeat one epoch."""
    token = _ignored.set(True)
    try:
        yield
    finally:
        _ignored.reset(token)
