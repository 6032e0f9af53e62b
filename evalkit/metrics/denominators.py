"""Watches the torch calls of `Mean`'s function, to learn what it divided by.

A batch's mean over tokens must count by its tokens, or the score depends on the batch size. Only
steps that are known to keep a mean a mean are followed. Whatever else the function does is opaque.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from evalkit.base.errors import InputError
from evalkit.batches.walking import leaves
from evalkit.metrics import losses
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


class _Total(NamedTuple):
    is_loss: bool = False
    size: Number = None  # its value, if it is the sum of a mask


class _Unreduced(NamedTuple):
    counted: torch.Tensor  # where the loss is of a label that is not ignored


_GIVEN = "given"  # a tensor of the batch, or a mask that is made from one


def number(tensor: torch.Tensor) -> Number:
    return tensor.item() if tensor.is_cpu else Sum.widen(tensor.detach()).reshape(()).clone()


class Watcher(TorchFunctionMode):
    def __init__(self, batch: Any, samples: int | None) -> None:
        super().__init__()
        self.tokens: Number = 0  # all that masks, weights and ignore_index have let through
        self._samples = samples
        self._marks: dict[int, tuple[Callable[[], Any], Any]] = {}  # by id: what has it, its mark
        self._selected: set[int] = set()  # how many rows each mask of the batch picked
        for _, leaf in leaves(batch, width=64):
            self._mark(leaf, _GIVEN)

    def terms(self, result: Any, values: torch.Tensor) -> tuple[Term, ...]:
        """What the function's `result` stands for. `values` is that as a tensor."""
        mark = self._mark_of(result)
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
            return (Term(mean, is_opaque=True),)
        return (self._over(values, mean, is_own=rows != self._samples),)

    def counted(self, result: Any) -> torch.Tensor | None:
        """If `result` is a loss for each label, where those are not ignored."""
        mark = self._mark_of(result)
        return mark.counted if isinstance(mark, _Unreduced) else None

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **(kwargs or {}))
        kwargs, name = losses.all_keywords(function, kwargs), getattr(function, "__name__", "")
        result = function(*args, **kwargs)
        try:
            self._follow(function, name.strip("_"), args, kwargs, result)
        except Exception:  # as inside vmap, where no value can be read
            self._mark(result, None)
        return result

    def _follow(self, function: Any, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if name == "pack_padded_sequence":
            self._selected.add(len(result[0]))
        elif name in ("item", "float", "int") and _is_constant(result):
            if isinstance(mark := self._mark_of(args[0]), _Mean | _Total):
                self._marks[id(result)] = lambda: result, mark
        elif name != "get" and isinstance(result, torch.Tensor):
            if function in losses.FUNCTIONS:
                self._mark(result, self._loss(function, args, kwargs, result))
            else:  # an operation in place gives its operand, whose mark this replaces
                step = None if {"alpha", "rounding_mode"} & kwargs.keys() else _STEPS.get(name)
                self._mark(result, step(self, result, *args) if step else None)

    def _mark(self, tensor: Any, mark: Any) -> None:
        if mark is None:
            self._marks.pop(id(tensor), None)
        elif isinstance(tensor, torch.Tensor):
            self._marks[id(tensor)] = weakref.ref(tensor), mark

    def _mark_of(self, value: Any) -> Any:
        owner, mark = self._marks.get(id(value), (None, None))
        return mark if owner is not None and owner() is value else None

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
        mark = self._mark_of(source)
        if not isinstance(mark, _Unreduced):
            return mark
        counted = mark.counted
        return (
            _Unreduced(counted.reshape(result.shape)) if counted.numel() == result.numel() else None
        )

    def _compared(self, result: torch.Tensor, *operands: Any) -> Any:
        """Comparing labels with labels gives pairs of samples, and no mask over tokens."""
        return _GIVEN if [self._mark_of(it) for it in operands].count(_GIVEN) == 1 else None

    def _both(self, result: torch.Tensor, *masks: Any) -> Any:
        return _GIVEN if all(self._mark_of(it) is _GIVEN for it in masks) else None

    def _picked(self, result: torch.Tensor, source: Any, index: Any = None, *_: Any) -> Any:
        mask = index[0] if isinstance(index, tuple) and index else index
        if result.ndim and self._mark_of(mask) is _GIVEN and mask.dtype == torch.bool:
            self._selected.add(len(result))
        return _GIVEN if self._mark_of(source) is _GIVEN else None

    def _summed(self, result: torch.Tensor, source: Any, *_: Any) -> Any:
        mark = self._mark_of(source)
        if result.ndim or isinstance(mark, _Mean | _Total):
            return mark if isinstance(mark, _Mean | _Total) else None
        return _Total(size=number(result) if mark is _GIVEN else None)

    def _averaged(self, result: torch.Tensor, source: Any, *_: Any) -> Any:
        if isinstance(mark := self._mark_of(source), _Mean | _Total):
            return mark
        if result.ndim or not source.ndim or len(source) not in (self._samples, *self._selected):
            return None  # such as a mean over classes, which says nothing of the batch's weight
        return self._mean(self._over(source, number(result)))

    def _clamped(self, result: torch.Tensor, source: Any, *_: Any) -> Any:
        """A count is kept from 0."""
        mark = self._mark_of(source)
        return mark if isinstance(mark, _Total) and mark.size is not None else None

    def _scaled(self, source: Any, factor: Any) -> Any:
        mark = self._mark_of(source)
        if not _is_constant(factor) or self._mark_of(factor) is not None or mark is _GIVEN:
            return None
        if isinstance(mark, _Mean):
            return _Mean(tuple(it._replace(value=it.value * factor) for it in mark.terms))
        if isinstance(mark, _Total) and mark.size is not None:
            return mark._replace(size=mark.size * factor)
        return mark

    def _multiplied(self, result: torch.Tensor, first: Any, second: Any) -> Any:
        if self._mark_of(first) is _GIVEN and _is_constant(second):
            return _GIVEN
        return self._scaled(first, second) or self._scaled(second, first)

    def _negated(self, result: torch.Tensor, source: Any) -> Any:
        return self._scaled(source, -1)

    def _divided(self, result: torch.Tensor, top: Any, bottom: Any) -> Any:
        if isinstance(self._mark_of(top), _Total):
            mark = self._mark_of(bottom)
            if isinstance(mark, _Total) and mark.size is not None:
                return self._mean(Term(number(result), mark.size, True))
            if _is_constant(bottom) and bottom == self._samples:
                return self._mean(Term(number(result)))
            # It may have been divided by a count that was not seen, and so be no sum any more.
            return _Total() if _is_constant(bottom) else None
        return self._scaled(top, 1 / bottom) if _is_constant(bottom) and bottom else None

    def _added(self, result: torch.Tensor, first: Any, second: Any, sign: int = 1) -> Any:
        marks = self._mark_of(first), self._mark_of(second)
        if _is_constant(second) and marks[1] is None and not isinstance(marks[0], _Mean):
            return _GIVEN if marks[0] is _GIVEN else self._clamped(result, first)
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
        if self._mark_of(second) is _GIVEN and _is_constant(first):
            return _GIVEN
        return self._added(result, first, second, -1)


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
        ("ne eq gt ge lt le invert logical_not isfinite isnan", Watcher._compared),
        ("and iand logical_and", Watcher._both),
        ("getitem masked_select narrow transpose permute movedim t repeat", Watcher._picked),
        ("clamp clamp_min clip", Watcher._clamped),
        ("sum count_nonzero", Watcher._summed),
        ("mean", Watcher._averaged),
        ("mul rmul", Watcher._multiplied),
        ("neg", Watcher._negated),
        ("div truediv", Watcher._divided),
        ("add radd", Watcher._added),
        ("sub", Watcher._subtracted),
        ("rsub", Watcher._subtracted_from),
    )
    for name in names.split()
}
