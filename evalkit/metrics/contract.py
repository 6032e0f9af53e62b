"""What a metric is, and the few optional things that one may tell its pool."""

import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol

import torch

from evalkit.base.errors import InputError


class Metric(Protocol):
    """Any object with these three methods.

    `update` gets its own copy of a batch, with gradients off and your CPU autocast. The copy is on
    the CPU, except under the strategy "gpu". Worker processes have copies of your globals, so keep
    what you count on the metric itself.

    One that also has `merge(other)` can use several workers. `merge` must work in place, be
    associative and commutative, and leave `other` unchanged. Without it, one worker gets all the
    batches, in order. So it does if the metric holds data after `reset`, such as a prior or FID's
    real features, since each copy would count that data again. On ranks, give each the same data.

    One that has `shrink(*args)` can make a large batch small before it is copied, as an argmax
    does. That runs on the calling thread, on the batch's own device, and gives a tuple which
    `update` must take in place of `args`. It must change neither the batch nor the metric. It is
    used only if every metric has one, and `update` is given no keyword.

    One may declare `higher_is_better`: a bool, or a dict of them by the key of its score.
    """

    def update(self, *args: Any, **kwargs: Any) -> Any: ...

    def compute(self) -> Any: ...

    def reset(self) -> Any: ...


# The index, in the serial order, of the batch that a pool is scoring.
batch_index: ContextVar[int | None] = ContextVar("batch_index", default=None)


def current_index(own_count: int) -> int:
    """The pool's batch index, or else the metric's own count."""
    index = batch_index.get()
    return own_count if index is None else index


def looks_like_a_metric(value: object) -> bool:
    return all(hasattr(type(value), it) for it in ("update", "compute"))


def can_merge(metric: object) -> bool:
    return callable(getattr(metric, "merge", None))


def shrink_of(metric: object) -> Any:
    return shrink if callable(shrink := getattr(metric, "shrink", None)) else None


def needs_no_copy(metric: object) -> bool:
    """Whether it is known to neither keep nor alter its inputs, so that it needs no copy.

    A subclass does not inherit the promise.
    """
    return bool(vars(type(metric)).get("_needs_no_copy"))


def takes(function: Callable[..., Any], keyword: str) -> bool:
    """Whether it can be called with that keyword. A module is judged by its `forward`."""
    if isinstance(function, torch.nn.Module):
        function = function.forward
    try:
        inspect.signature(function).bind_partial(**{keyword: None})
    except TypeError:
        return False
    except ValueError:  # a built-in function that has no signature
        pass
    return True


def accepts(metric: Any, keyword: str) -> bool:
    """Whether its `update` has a use for that keyword. A wrapper answers for what it wraps."""
    ask = getattr(type(metric), "_accepts", None)
    return ask(metric, keyword) if ask else takes(metric.update, keyword)


def with_parts(metric: Any) -> Iterator[Any]:
    """A metric and, if it is an `Apply`, every metric inside it."""
    yield metric
    if hasattr(type(metric), "_parts"):
        for part in metric._parts():
            yield from with_parts(part)


def history_keepers(metric: Any) -> list[Any]:
    """The library metrics inside it whose `compute` remembers earlier epochs."""
    adapters = (part for part in with_parts(metric) if hasattr(type(part), "_history_keepers"))
    return [keeper for adapter in adapters for keeper in adapter._history_keepers()]


def preloaded(metric: Any) -> float:
    """A sum over the data that library metrics inside it keep through `reset`."""
    adapters = (part for part in with_parts(metric) if hasattr(type(part), "_preloaded"))
    return sum(adapter._preloaded() for adapter in adapters)


def move_to(metric: object, device: torch.device) -> None:
    if callable(to := getattr(metric, "to", None)):
        to(device)


def _innermost(metric: Any) -> Any:
    while (inner := getattr(metric, "__dict__", {}).get("_inner")) is not None:
        metric = inner
    return metric


def is_exact(metric: object) -> bool:
    """Whether it works in float64 throughout. Others may sum float32 behind a Python float."""
    return bool(vars(type(_innermost(metric))).get("_exact"))


def kind_of(metric: object) -> str:
    """The qualified name of the class or function that does the work."""
    metric = _innermost(metric)
    subject: Any = metric if hasattr(metric, "__qualname__") else type(metric)
    return f"{subject.__module__}.{subject.__qualname__}"


def check_mergeable(metric: object, other: object, *settings: str) -> None:
    same = type(other) is type(metric)
    if not same or any(getattr(metric, name) != getattr(other, name) for name in settings):
        raise InputError(
            f"A {type(metric).__name__} can only be merged with another that has the same "
            f"settings, not with this {type(other).__name__}."
        )
