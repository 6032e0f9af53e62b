"""Metrics made from a function of yours."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from evalkit.base.errors import InputError
from evalkit.batches.counting import count_samples
from evalkit.metrics import cases
from evalkit.metrics.adapters import adapt
from evalkit.metrics.contract import (
    accepts,
    can_merge,
    check_mergeable,
    current_index,
    move_to,
    shrink_of,
    takes,
)
from evalkit.metrics.labels.inputs import as_tensor
from evalkit.metrics.means.denominators import Watcher
from evalkit.metrics.means.weighing import UNCOUNTED, Seen, Weighing, weighted
from evalkit.metrics.means.widening import holds_narrow, is_narrow, widening
from evalkit.metrics.sums import Sum
from evalkit.timing.phases import Phase


def _function(owner: str, name: str, value: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(value):
        raise InputError(f"{owner} needs a function as {name}, not {value!r}.")
    return value


Direction = bool | Mapping[str, Any] | None


def _direction(value: Direction) -> Direction:
    if not isinstance(value, bool | Mapping | None):
        raise InputError(
            "higher_is_better must be True, False, or a dict of them by the key of the score, "
            f"not {value!r}."
        )
    return value


class _Early(NamedTuple):
    """What `shrink` has already worked out, for `update`."""

    value: Any


def _is_early(args: tuple[Any, ...]) -> bool:
    return len(args) == 1 and type(args[0]) is _Early


class PerBatch:
    """`reduce` of the list of every `fn(*args)`, in batch order."""

    higher_is_better: Direction = None
    _holds_narrow = False

    def __init__(
        self,
        fn: Callable[..., Any],
        reduce: Callable[[list[Any]], Any] = list,
        *,
        higher_is_better: Direction = None,
    ) -> None:
        if higher_is_better is not None:  # or else a subclass's own declaration holds
            self.higher_is_better = _direction(higher_is_better)
        self._inner = _function("PerBatch", "fn", fn)
        self._reduce = _function("PerBatch", "reduce", reduce)
        self.reset()

    def reset(self) -> None:
        self._values: list[tuple[int, Any]] = []
        self._holds_narrow = False

    def _accepts(self, keyword: str) -> bool:
        return takes(self._inner, keyword)

    def update(self, *args: Any, **kwargs: Any) -> Any:
        with widening(has_narrow := holds_narrow(*args, *kwargs.values())):
            value = self._inner(*args, **kwargs)
        self._holds_narrow |= has_narrow and holds_narrow(value)
        self._values.append((current_index(len(self._values)), value))
        return value

    def merge(self, other: "PerBatch") -> None:
        check_mergeable(self, other)
        self._values += other._values
        self._holds_narrow |= other._holds_narrow

    def compute(self) -> Any:
        with widening(self._holds_narrow):
            return self._reduce([value for _, value in sorted(self._values, key=itemgetter(0))])


class Apply:
    """`metric`, or a dict of metrics, fed `*fn(*args)`: post-processing that runs in the worker.

    If `fn` returns anything but a tuple, that is the one argument. A keyword goes to `fn` if that
    takes it, and otherwise to the metrics that do. With `shrink`, `fn` runs before a large batch
    is copied, on its device, and must not change it.

    It is mergeable if every metric inside is, and has their directions. For example, this is the
    accuracy of a causal language model, which predicts the next token:

        tokens = Classification(50_257, ignore_index=-100)
        Apply(lambda logits, labels: (logits[:, :-1].mT, labels[:, 1:]), tokens, shrink=True)
    """

    _shrinks = False

    def __init__(self, fn: Callable[..., Any], metric: Any, *, shrink: bool = False) -> None:
        self._fn, self._shrinks = _function("Apply", "fn", fn), shrink
        self._named = isinstance(metric, Mapping)
        members = metric.items() if self._named else [("given to Apply", metric)]
        self._members = {name: adapt(member, name) for name, member in members}
        self._inner = None if self._named else next(iter(self._members.values()))
        self._phases: dict[str, Phase] = {}

    def reset(self) -> None:
        for member in self._members.values():
            member.reset()

    def _parts(self) -> list[Any]:
        return list(self._members.values())

    def _accepts(self, keyword: str) -> bool:
        return takes(self._fn, keyword) or any(accepts(part, keyword) for part in self._parts())

    @property
    def shrink(self) -> Any:
        return self._shrunk if self._shrinks else None

    def _shrunk(self, *args: Any) -> tuple[_Early]:
        args = self._applied(args, {})
        members = self._members.items()
        return (_Early({k: it(*args) if (it := shrink_of(m)) else args for k, m in members}),)

    def _applied(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        with widening(holds_narrow(*args, *kwargs.values())):
            result = self._fn(*args, **kwargs)
        return result if isinstance(result, tuple) else (result,)

    def update(self, *args: Any, **kwargs: Any) -> Any:
        rest = {key: value for key, value in kwargs.items() if not takes(self._fn, key)}
        if unused := [key for key in rest if not self._accepts(key)]:
            raise InputError(f"Neither Apply's fn nor its metrics take the keyword {unused[0]}=.")
        own = {key: kwargs[key] for key in kwargs.keys() - rest.keys()}
        each = (
            args[0].value
            if _is_early(args)
            else dict.fromkeys(self._members, self._applied(args, own))
        )
        values = {}
        for name, member in self._members.items():
            with self._phases.get(name) or contextlib.nullcontext():
                value = member.update(
                    *each[name], **{k: v for k, v in rest.items() if accepts(member, k)}
                )
            values[name] = None if value is member else value
        return self._shaped(values)

    @property
    def merge(self) -> "Callable[[Apply], None] | None":
        """There is a `merge` only if every metric inside has one."""
        return self._merge if all(map(can_merge, self._members.values())) else None

    def _merge(self, other: "Apply") -> None:
        check_mergeable(self, other)
        for name, member in self._members.items():
            member.merge(other._members[name])

    def compute(self) -> Any:
        return self._shaped({name: member.compute() for name, member in self._members.items()})

    def to(self, device: torch.device) -> "Apply":
        for member in self._members.values():
            move_to(member, device)
        return self

    def _shaped(self, values: dict[str, Any]) -> Any:
        return values if self._named else next(iter(values.values()))


def _named_members(metric: Any) -> dict[str, Any]:
    return metric._members if isinstance(metric, Apply) and metric._named else {}


def with_members(metric: Any, name: str) -> Iterator[tuple[str, Any]]:
    """A metric and, as "name.member", those in the dict of an `Apply`."""
    yield name, metric
    for key, member in _named_members(metric).items():
        yield from with_members(member, f"{name}.{key}")


def time_members(metric: Any, name: str) -> None:
    """Have each of those members timed under its own name."""
    for path, part in with_members(metric, name):
        for key in _named_members(part):
            part._phases[key] = Phase("accumulate", f"{path}.{key}")


class Mean:
    """The mean of `fn(output, target)` over all the data: a loss, without a second pass.

    `fn` gives a batch's mean, or a value for each sample or token. `Mean` watches its torch calls,
    and counts a batch by what `fn` divided by:
    - One of torch's losses: the labels that are not ignored, or the sum of their class weights.
    - `x[mask].mean()` or `x.sum() / mask.sum()`: the sum of the mask.
    - A value for each token or pixel, or their mean: their number, less those the loss ignored.
    - A sum of such means: each mean's own count.
    - A value for each sample, or one for the whole batch, such as a contrastive loss: its samples.

    So to count every image alike, whatever its size or mask, give a value for each sample. For
    RMSE, give the mean square, and take the root of the score. `fn` computes in float32 where a
    batch has 16 bits, as in `Apply` and `PerBatch`. `update` returns the batch's value.

    Args:
        weight: `(output, target) -> the batch's count`, where `Mean` cannot tell it. `fn` must then
            give the mean over just that. A batch of weight 0 is skipped.
        shrink: Run `fn` and `weight` before a large batch is copied, on its device. They must not
            change it.
        higher_is_better: Which way is better. For one of torch's own losses, that is known.
    """

    higher_is_better: Direction = None
    _shrinks = False

    def __init__(
        self,
        fn: Callable[..., Any],
        weight: Callable[..., Any] | None = None,
        *,
        shrink: bool = False,
        higher_is_better: bool | None = None,
    ) -> None:
        if higher_is_better is not None:
            self.higher_is_better = _direction(higher_is_better)
        self._inner, self._shrinks = _function("Mean", "fn", fn), shrink
        self._weight = weight if weight is None else _function("Mean", "weight", weight)
        self.reset()

    def reset(self) -> None:
        self._total, self._weights = Sum(), Sum()  # with `weight`
        self._weighing = Weighing()  # without

    def _accepts(self, keyword: str) -> bool:
        return takes(self._inner, keyword)

    @property
    def shrink(self) -> Any:
        return (lambda *args: (_Early(self._measured(args, {})),)) if self._shrinks else None

    def _measured(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The values, where they count if not everywhere, and the weight or else what was seen."""
        narrow = widening(holds_narrow(*args, *kwargs.values()))
        args = tuple(it.float() if is_narrow(it) else it for it in args)  # for compiled code too
        if self._weight is not None:
            with narrow:
                result = self._inner(*args, **kwargs)
                own = {k: v for k, v in kwargs.items() if takes(self._weight, k)}
                weight = self._weight(*args, **own)
            values = _values(result)
            return values, None, _one_number(weight, values)
        samples = count_samples(*(args or kwargs.values()))
        batch = (*args, *kwargs.values())
        watcher = Watcher(batch, samples)
        with narrow, watcher:
            result = self._inner(*args, **kwargs)
        values = _values(result)
        terms = watcher.terms(result, values)
        if samples is None and any(it.size is None for it in terms):
            raise InputError(UNCOUNTED)
        return values, watcher.counted(result), Seen.of(terms, watcher.tokens, batch, samples)

    def update(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        values, counted, weight = args[0].value if _is_early(args) else self._measured(args, kwargs)
        mean = values.mean() if counted is None else values.sum() / counted.sum()
        if cases.are_wanted() and values.numel():
            rows = values.reshape(len(values) if values.ndim else 1, -1)
            sizes = rows.shape[1] if counted is None else counted.reshape(rows.shape).sum(1)
            cases.give(self, {"": rows.sum(1) / sizes})
        if isinstance(weight, Seen):
            self._weighing.add(weight)
        else:
            self._total.add(weighted(mean, weight))
            self._weights.add(weight)
        return mean

    def merge(self, other: "Mean") -> None:
        check_mergeable(self, other)
        self._total.merge(other._total)
        self._weights.merge(other._weights)
        self._weighing.merge(other._weighing)

    def compute(self) -> float:
        if self._weighing:
            return self._weighing.mean()
        weight = float(self._weights.read())
        return float(self._total.read()) / weight if weight else math.nan

    def to(self, device: torch.device) -> "Mean":
        if isinstance(self._inner, torch.nn.Module):  # a loss may hold class weights
            self._inner = copy.deepcopy(self._inner).to(device)
        return self


def _values(result: Any) -> torch.Tensor:
    return Sum.widen(as_tensor(result, "What Mean's fn returns"))


def _one_number(weight: Any, values: torch.Tensor) -> torch.Tensor:
    """A batch's weight, in the type and on the device of `values`."""
    shape: tuple[int, ...] = tuple(np.shape(weight))
    if math.prod(shape) != 1:
        raise InputError(
            f"Mean's weight must give one number for the batch, not the shape {shape}. For "
            "weighted samples, return their weighted mean from fn, and the sum from weight."
        )
    if isinstance(weight, torch.Tensor) and not weight.is_cpu:
        return weight.detach().to(values).reshape(())
    number = weight.item() if isinstance(weight, torch.Tensor | np.ndarray) else weight
    return values.new_full((), float(number))  # filled in on the device: a copy would sync
