"""Lets a metric remember from one `evaluate` to the next, as it would in a plain loop."""

import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from evalkit.pool.evaluator import AsyncEvaluator
from evalkit.pool.history import History, Path, from_inside, to_inside
from evalkit.pool.metric_set import MetricSet, is_builder

# By the id of the user's metric, as `==` on a torchmetrics metric builds another metric.
_histories: dict[int, History] = {}
_immortal: list[Any] = []  # those that allow no weak reference, so that their ids stay theirs
_ignored = ContextVar("ignored", default=False)


@contextlib.contextmanager
def lent(metrics: Any, inside: Path) -> Iterator[dict[str, History] | None]:
    """For one `evaluate` to bring up to date. It scores wrappers, with each metric at `inside`."""
    if _ignored.get() or is_builder(metrics) or isinstance(metrics, AsyncEvaluator):
        yield None  # a builder makes new metrics, and a pool keeps its own history
        return
    MetricSet.of(metrics)  # for its errors
    own = dict(metrics.items())
    known = {name: _histories.get(id(metric)) for name, metric in own.items()}
    yield (history := {name: to_inside(it, inside) for name, it in known.items() if it})
    for name, changes in history.items():
        _keep(own[name], from_inside(changes, inside))


def _keep(metric: Any, history: History) -> None:
    if id(metric) not in _histories:
        try:
            weakref.finalize(metric, _histories.pop, id(metric), None)
        except TypeError:
            _immortal.append(metric)
    _histories[id(metric)] = history


@contextlib.contextmanager
def ignored() -> Iterator[None]:
    """For runs that repeat one epoch."""
    token = _ignored.set(True)
    try:
        yield
    finally:
        _ignored.reset(token)
