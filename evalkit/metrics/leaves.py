"""The metrics inside an `Apply`, and the rows that one gives for a batch."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from evalkit.metrics import cases
from evalkit.metrics.composed import Apply, Mean, _Early, _is_early
from evalkit.metrics.dice import Dice
from evalkit.metrics.means.weighing import Seen
from evalkit.metrics.perplexity import Perplexity
from evalkit.metrics.retrieval import Retrieval
from evalkit.metrics.surface import SurfaceDistance


def replaced(metric: Any, wrap: Callable[[Any], Any]) -> Any:
    """`wrap(metric)`, or for an `Apply` a twin that feeds the same to its members."""
    kind: Any = type(metric)
    if not issubclass(kind, Apply) or (kind.update, kind.compute) != (Apply.update, Apply.compute):
        return wrap(metric)
    twin = copy.copy(metric)
    twin._members = {name: replaced(it, wrap) for name, it in metric._members.items()}
    return twin


def gives_only_means(metric: Any) -> bool:
    """Whether each of its scores is the mean of a column of its rows."""
    return type(metric) in (Mean, Dice, SurfaceDistance, Retrieval, Perplexity)


def updated(metric: Any, args: tuple[Any, ...]) -> tuple[Any, cases.Rows | None]:
    """What its `update` gives, and its rows, if it has any."""
    weights = None
    if type(metric) is Mean:
        args = args if _is_early(args) else (_Early(metric._measured(args, {})),)
        weights = _weights(*args[0].value)
    with cases.collected() as given:
        value = metric.update(*args)
    if len(own := [rows for owner, rows in given if owner is metric]) != 1:
        return value, None
    return value, own[0] if weights is None else own[0]._replace(weights=weights)


def _weights(values: torch.Tensor, counted: torch.Tensor | None, weight: Any) -> torch.Tensor:
    """Of a Mean's rows: the tokens that count in each, or else its share of the batch's weight."""
    rows = len(values) if values.ndim else 1
    if counted is not None and rows:
        return counted.reshape(rows, -1).sum(1).to(values)
    if isinstance(weight, Seen):
        sizes = (it.size for it in weight.terms if it.size is not None)
        weight = next(sizes, weight.samples or rows)
    return values.new_ones(rows) * weight / max(rows, 1)
