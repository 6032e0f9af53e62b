"""Lets a metric remember from one `evaluate` to the next, or refuses where it would forget."""

import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from evalkit.base.errors import InputError
from evalkit.metrics.contract import history_keepers
from evalkit.pool.evaluator import AsyncEvaluator
from evalkit.pool.follower import Lent, lending
from evalkit.pool.history import History
from evalkit.pool.metric_set import MetricSet, is_builder

# By the id of the user's metric, as `==` on a torchmetrics metric builds another metric. None for
# one that has a history which is not known.
_histories: dict[int, History | None] = {}
_ignored = ContextVar("ignored", default=False)


@contextlib.contextmanager
def checked(metrics: Any) -> Iterator[None]:
    """Around one `evaluate`. A builder makes new metrics, and a pool keeps its own history."""
    if _ignored.get() or is_builder(metrics) or isinstance(metrics, AsyncEvaluator):
        yield
        return
    keepers = {name for name, it in MetricSet.of(metrics).templates.items() if history_keepers(it)}
    own = dict(metrics.items())
    known = {name: _histories[id(it)] for name, it in own.items() if id(it) in _histories}
    _refuse({name for name, history in known.items() if history is None})
    with lending(lent := Lent(metrics, {name: it for name, it in known.items() if it})):
        yield
    if not lent.was_used:  # the metrics were wrapped, or scored in other processes
        _refuse(keepers & known.keys())
    for name, history in (lent.history if lent.was_used else dict.fromkeys(keepers)).items():
        _keep(own[name], history)


def _keep(metric: Any, history: History | None) -> None:
    with contextlib.suppress(TypeError):  # its class allows no weak reference
        if id(metric) not in _histories:
            weakref.finalize(metric, _histories.pop, id(metric), None)
        _histories[id(metric)] = history


def _refuse(names: set[str]) -> None:
    if names:
        raise InputError(
            f"The metric {min(names)!r} remembers earlier epochs, but an evaluate() with devices=, "
            "ids= or intervals starts from a new copy. Leave those options out, or pass a new "
            "metric each time."
        )


@contextlib.contextmanager
def ignored() -> Iterator[None]:
    """For runs that repeat one epoch."""
    token = _ignored.set(True)
    try:
        yield
    finally:
        _ignored.reset(token)
