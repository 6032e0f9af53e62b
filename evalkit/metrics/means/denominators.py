"""Watches the torch calls of `Mean`'s function, to learn what it divided by.

A batch's mean over tokens must count by its tokens, or the score depends on the batch size. Only
steps that are known to keep a mean a mean are followed. Whatever else the function does is opaque.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from evalkit.base.errors import InputError
from evalkit.metrics.means import losses
from evalkit.metrics.means.origins import Notes, Origins
from evalkit.metrics.sums import Sum

Number = Any  # a float, or else a 0-d tensor on a device, where reading it would sync


class Term(NamedTuple):
    """One of the means that a batch's value is the sum of."""

    value: Number
    size: Number = None  # the count that it was divided by; None for the batch's samples
    is_own: bool = False  # whether a mask, weights or the function chose the count, not a shape
    left_out: Number = 1  # 0 if it is over every position, and so over any padding too
    is_opaque: bool = False


class _Mean(NamedTuple):
    terms: tuple[Term, ...]
    size: Number = None  # the mask's sum, if it is the mean of a mask


class _Total(NamedTuple):
    is_loss: bool = False
    size: Number = None  # its value, if it is the sum of a mask


class _Unreduced(NamedTuple):
    counted: torch.Tensor  # where the loss is of a label that is not ignored


class _Counts(NamedTuple):
    """A mask that was summed along some of its dimensions."""


class _Shares(NamedTuple):
    """Values that were each divided by the sum or the mean of a mask."""

    of: _Total | _Mean


def number(tensor: torch.Tensor) -> Number:
    return tensor.item() if tensor.is_cpu else Sum.widen(tensor.detach()).reshape(()).clone()


class Watcher(TorchFunctionMode):
    def __init__(self, batch: Any, samples: int | None) -> None:
        super().__init__()
        self.tokens: Number = 0  # all that masks, weights and ignore_index have let through
        self._samples = samples
        self._origins, self._marks = Origins(batch, samples), Notes()
        self._selected: set[int] = set()  # how many rows each mask of the batch picked
        self._read: list[tuple[float, _Total]] = []  # the sums that became Python's numbers

    def terms(self, result: Any, values: torch.Tensor) -> tuple[Term, ...]:
        """What the function's `result` stands for. `values` is that as a tensor."""
        mark = self._marks[result]
        if isinstance(mark, _Mean):
            return mark.terms
        if isinstance(mark, _Total) and mark.is_loss:
            raise InputError(
                "Mean's fn gives a batch's summed loss, and must give its mean. Drop "
                "reduction='sum', or divide by len(target) for the mean over samples."
            )
        if (counted := self.counted(result)) is not None:
            count = counted.sum()
            left_out = number(counted.numel() - count)
            return (Term(number(values.sum() / count), number(count), True, left_out),)
        mean, rows = number(values.mean()), len(values) if values.ndim else None
        if values.numel() == 1 and not (rows and (self._samples == 1 or rows in self._selected)):
            return (self._quotient(result) or Term(mean, is_opaque=True),)
        return (self._over(values, mean, is_own=rows != self._samples),)

    def counted(self, result: Any) -> torch.Tensor | None:
        """If `result` is a loss for each label, where those are not ignored."""
        mark = self._marks[result]
        return mark.counted if isinstance(mark, _Unreduced) else None

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **(kwargs or {}))
        function = losses.unpatched(function)
        kwargs, name = losses.all_keywords(function, kwargs), getattr(function, "__name__", "")
        result = function(*args, **kwargs)
        try:
            self._follow(function, name.strip("_"), args, kwargs, result)
        except Exception:  # as inside vmap, where no value can be read
            self._marks[result] = None
        return result

    def _follow(self, function: Any, name: str, args: Any, kwargs: Any, result: Any) -> None:
        self._origins.follow(name, args, kwargs, result)
        if name == "pack_padded_sequence":
            self._selected.add(len(result[0]))
        elif name in ("nonzero", "argwhere", "where") and len(args) == 1:
            if self._origins.can_select(args[0]):
                self._selected.add(len(result[0] if isinstance(result, tuple) else result))
        elif name in ("item", "float", "int") and _is_constant(result):
            if isinstance(mark := self._marks[args[0]], _Mean | _Total):
                self._marks[result] = mark
            if isinstance(mark, _Total):
                self._read.append((result, mark))
        elif name == "get":
            if function.__self__ is torch.Tensor.data:
                self._marks[result] = self._marks[args[0]]
        elif isinstance(result, torch.Tensor):
            if function in losses.FUNCTIONS:
                self._marks[result] = self._loss(function, args, kwargs, result)
            else:  # an operation in place gives its operand, whose mark this replaces
                step = None if {"alpha", "rounding_mode"} & kwargs.keys() else _STEPS.get(name)
                self._marks[result] = step(self, result, *args) if step else None

    def _quotient(self, result: Any) -> Term | None:
        """Python's own division is not seen, but its value shows what was divided by what."""
        counts = [*self._selected, *(it for it, mark in self._read if mark.size is not None)]
        for count in reversed(counts) if _is_constant(result) else ():
            sums = (it * scale for it, _ in self._read for scale in (1, 100))  # or in percent
            if count and any(math.isclose(result * count, it, rel_tol=1e-6) for it in sums):
                return Term(result, count, True)
        return None

    def _mean(self, term: Term) -> _Mean:
        if term.is_own:
            self.tokens = self.tokens + term.size
        return _Mean((term,))

    def _over(self, values: torch.Tensor, mean: Number, is_own: bool = False) -> Term:
        is_selected = bool(values.ndim) and len(values) in self._selected
        return Term(mean, values.numel(), is_own or is_selected, int(is_selected))

    def _loss(self, function: Any, args: Any, kwargs: dict[str, Any], result: torch.Tensor) -> Any:
        reduction, labels = losses.reduction_of(kwargs), losses.class_labels(function, args)
        counted = None if labels is None else losses.counted(labels, kwargs)
        if reduction in ("none", "sum"):
            if counted is not None:
                self.tokens = self.tokens + number(counted.sum())
            if reduction == "sum":
                return _Total(is_loss=True)
            return None if counted is None else _Unreduced(counted)
        value, weights = number(result), kwargs.get("weight")
        if labels is not None and counted is not None:
            count = number(counted.sum())
            left_out = labels.numel() - count + self._over(labels, value).left_out
            if weights is not None:
                count = number((Sum.widen(weights)[labels * counted] * counted).sum())
            return self._mean(Term(value, count, True, left_out))
        if function.__name__ in ("l1_loss", "mse_loss") and weights is not None:
            return self._mean(Term(value, number(Sum.widen(weights).sum()), True))
        if function.__name__ == "ctc_loss":
            return self._mean(Term(value, args[0].shape[1] if args[0].ndim == 3 else 1, True))
        if reduction == "batchmean" and len(args[0]) == self._samples:
            return self._mean(Term(value))
        return self._mean(self._over(args[0], value))

    # Each step gets the result of a call and its arguments, and gives the result's mark.

    def _same(self, result: torch.Tensor, source: Any, *_: Any) -> Any:
        mark = self._marks[source]
        if result.ndim > 1 and source.ndim == 1 and len(source) in self._selected:
            self._selected.add(len(result))  # a flat selection is put back in rows
        if not isinstance(mark, _Unreduced):
            return mark
        counted = mark.counted
        return (
            _Unreduced(counted.reshape(result.shape)) if counted.numel() == result.numel() else None
        )

    def _picked(self, result: torch.Tensor, _: Any, index: Any = None) -> None:
        mask = index[0] if isinstance(index, tuple) and index else index
        if result.ndim and self._origins.can_select(mask) and mask.dtype == torch.bool:
            self._selected.add(len(result))

    def _filled(self, result: torch.Tensor, *operands: Any) -> Any:
        """Shares stay shares where some are set to 0, or all are multiplied by a loss."""
        marks = (self._marks[it] for it in operands)
        return next((it for it in marks if isinstance(it, _Shares)), None)

    def _summed(self, result: torch.Tensor, source: Any, *_: Any) -> Any:
        mark = self._marks[source]
        if isinstance(mark, _Mean | _Total):
            return mark
        is_count = isinstance(mark, _Counts) or self._origins.can_count(source)
        if result.ndim:
            return _Counts() if is_count else None
        if isinstance(mark, _Shares) and isinstance(mark.of, _Total):
            return self._mean(Term(number(result), mark.of.size, True))
        return _Total(isinstance(mark, _Unreduced), number(result) if is_count else None)

    def _averaged(self, result: torch.Tensor, source: Any, *_: Any) -> Any:
        if isinstance(mark := self._marks[source], _Mean | _Total):
            return mark
        if result.ndim or not source.ndim or len(source) not in (self._samples, *self._selected):
            return None  # such as a mean over classes, which says nothing of the batch's weight
        value = number(result)
        if isinstance(mark, _Shares) and isinstance(mark.of, _Mean):
            return self._mean(Term(value, mark.of.size, True))
        size = value * source.numel() if self._origins.can_count(source) else None
        return self._mean(self._over(source, value))._replace(size=size)

    def _averaged_but_nan(self, result: torch.Tensor, source: Any, *_: Any) -> Any:
        if self._averaged(result, source) is None:
            return None
        return self._mean(Term(number(result), number((source == source).sum()), True))

    def _clamped(self, result: torch.Tensor, source: Any, *limits: Any) -> Any:
        """A count is kept from 0."""
        mark = self._marks[source]
        is_count = isinstance(mark, _Total) and mark.size is not None
        return mark if is_count and all(map(self._origins.is_foreign, limits)) else None

    def _constant(self, value: Any) -> Number | None:
        """Its value, if it is one number that has nothing to do with the batch."""
        if self._marks[value] is not None or not self._origins.is_foreign(value):
            return None
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            return number(value)
        return value if _is_constant(value) else None

    def _scaled(self, source: Any, factor: Number | None) -> Any:
        mark = self._marks[source]
        if factor is None:
            return None
        if isinstance(mark, _Mean):
            return _Mean(tuple(it._replace(value=it.value * factor) for it in mark.terms))
        if isinstance(mark, _Total) and mark.size is not None:
            return mark._replace(size=mark.size * factor)
        return mark

    def _multiplied(self, result: torch.Tensor, first: Any, second: Any) -> Any:
        for source, factor in ((first, second), (second, first)):
            if self._marks[source] and (mark := self._scaled(source, self._constant(factor))):
                return mark
        return self._filled(result, first, second)

    def _negated(self, result: torch.Tensor, source: Any) -> Any:
        return self._scaled(source, -1)

    def _divided(self, result: torch.Tensor, top: Any, bottom: Any) -> Any:
        above, below = self._marks[top], self._marks[bottom]
        if isinstance(below, _Total | _Mean) and below.size is not None:
            if type(above) is type(below):
                return self._mean(Term(number(result), below.size, True))
            if result.ndim:
                return _Shares(below)
        if not isinstance(above, _Total):
            divisor = self._constant(bottom) if above else None
            return None if divisor is None else self._scaled(top, _inverse(divisor))
        if not _is_constant(bottom):
            return None
        if bottom in (self._samples, *self._selected):
            return self._mean(Term(number(result), bottom, bottom in self._selected))
        return _Total()  # it may have been divided by a count that was not seen, and be no sum

    def _added(self, result: torch.Tensor, first: Any, second: Any, sign: int = 1) -> Any:
        marks = self._marks[first], self._marks[second]
        if _is_constant(second) and marks[1] is None and not isinstance(marks[0], _Mean):
            return marks[0] if second == 0 else self._clamped(result, first)
        if all(isinstance(it, _Total) for it in marks):
            is_count = all(it.size is not None for it in marks)
            size = number(result) if is_count and self._origins.is_one_sided(result) else None
            return _Total(any(it.is_loss for it in marks), size)
        if result.numel() != 1 or not any(isinstance(it, _Mean) for it in marks):
            return None
        if isinstance(marks[1], _Mean) and not isinstance(marks[0], _Mean) and result is first:
            first = result.detach() - sign * second.detach()  # it was written over
        ours, theirs = (
            mark.terms if isinstance(mark, _Mean) else (_unfollowed(it),)
            for it, mark in zip((first, second), marks, strict=True)
        )
        return _Mean((*ours, *(it._replace(value=sign * it.value) for it in theirs)))

    def _subtracted(self, result: torch.Tensor, first: Any, second: Any) -> Any:
        return self._added(result, first, second, -1)

    def _subtracted_from(self, result: torch.Tensor, second: Any, first: Any) -> Any:
        if _is_constant(first) and (mark := self._clamped(result, second)):
            return mark._replace(size=number(result))  # all positions, less the padding
        return self._added(result, first, second, -1)


def _inverse(value: Number) -> Number:
    return 1 / value if isinstance(value, torch.Tensor) or value else math.nan


def _is_constant(value: Any) -> bool:
    return isinstance(value, int | float)


def _unfollowed(value: Any) -> Term:
    if isinstance(value, torch.Tensor):
        return Term(number(value), is_opaque=True)
    return Term(float(value))


# By a call's name, without the underscores around it.
_STEPS: dict[str, Callable[..., Any]] = {
    name: step
    for names, step in (
        ("to type type_as float double half bfloat16 long int bool cpu cuda", Watcher._same),
        ("detach clone contiguous view view_as reshape flatten squeeze unsqueeze", Watcher._same),
        ("expand expand_as", Watcher._same),
        ("getitem masked_select", Watcher._picked),
        ("where nan_to_num masked_fill", Watcher._filled),
        ("clamp clamp_min clip max maximum", Watcher._clamped),
        ("sum nansum count_nonzero", Watcher._summed),
        ("mean", Watcher._averaged),
        ("nanmean", Watcher._averaged_but_nan),
        ("mul rmul", Watcher._multiplied),
        ("neg", Watcher._negated),
        ("div truediv", Watcher._divided),
        ("add radd", Watcher._added),
        ("sub", Watcher._subtracted),
        ("rsub", Watcher._subtracted_from),
    )
    for name in names.split()
}
