"""Lets `evaluate(strategy="auto")` start each epoch with the choice of the one before."""

import contextlib
import weakref
from typing import Any

from evalkit.changes.settings import Settings
from evalkit.data.loaders import length_of
from evalkit.pool.metric_set import MetricSet, is_builder
from evalkit.pool.strategies.strategy import Choice

_by_model: "weakref.WeakKeyDictionary[Any, dict[Any, Choice]]" = weakref.WeakKeyDictionary()


def choice_for(model: Any, metrics: Any, batches: Any, settings: Settings) -> Choice:
    """The same one for the same model, kinds of metric, number of batches and precision."""
    length = length_of(batches)
    if is_builder(metrics):
        kinds: Any = getattr(metrics, "__code__", type(metrics))
    else:
        kinds = tuple(MetricSet.of(metrics).kinds.items())
    choice = Choice(expected=length)
    with contextlib.suppress(TypeError):  # a model that cannot be weakly referred to
        key = kinds, length, settings.precision, settings.compile
        choice = _by_model.setdefault(model, {}).setdefault(key, choice)
    return choice
