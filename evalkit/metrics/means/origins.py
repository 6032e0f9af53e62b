"""Which side of a batch each tensor of a function comes from.

That tells a count of tokens from a union of prediction and truth, or a count of pairs of samples.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from evalkit.batches.walking import leaves

_OUTPUT, _TARGET, _ACROSS = 1, 2, 4  # bits; the last is for values that join several samples

_MOVES = frozenset(("to", "type_as", "view_as", "reshape_as", "expand_as"))
_MAKERS = frozenset(("arange", "zeros", "ones", "full", "empty"))  # they take only a size
_PICKS = frozenset(("getitem", "masked_select", "narrow", "unbind", "nonzero", "argwhere", "where"))
_DIAGONALS = frozenset(("eye", "diag", "fill_diagonal", "triu", "tril"))
_COMPARISONS = frozenset(("eq", "ne", "gt", "ge", "lt", "le"))
_PRODUCTS = frozenset(("matmul", "mm", "linear", "einsum", "outer", "cdist"))


class Notes:
    """A value for each object, by its identity. It keeps no tensor alive."""

    def __init__(self) -> None:
        self._notes: dict[int, tuple[Callable[[], Any], Any]] = {}

    def __setitem__(self, owner: Any, note: Any) -> None:
        if note is None:
            self._notes.pop(id(owner), None)
        else:
            find = weakref.ref(owner) if isinstance(owner, torch.Tensor) else lambda: owner
            self._notes[id(owner)] = find, note

    def __getitem__(self, owner: Any) -> Any:
        find, note = self._notes.get(id(owner), (None, None))
        return note if find is not None and find() is owner else None


class Origins:
    def __init__(self, batch: tuple[Any, ...], samples: int | None) -> None:
        self._sides, self._samples = Notes(), samples
        for side, part in ((_OUTPUT, batch[:1]), (_TARGET, batch[1:])):
            for _, leaf in leaves(part, width=64):
                if isinstance(leaf, torch.Tensor):
                    self._sides[leaf] = side

    def is_foreign(self, value: Any) -> bool:
        """Whether nothing of the batch went into it."""
        return not self._sides[value]

    def can_select(self, value: Any) -> bool:
        return self.can_count(value) or self._sides[value] == _OUTPUT | _TARGET

    def can_count(self, value: Any) -> bool:
        if self.is_foreign(value) and isinstance(value, torch.Tensor):  # as a mask from NumPy is
            return value.ndim > 1 and len(value) == self._samples
        return self._sides[value] in (_OUTPUT, _TARGET)

    def is_one_sided(self, value: Any) -> bool:
        return (self._sides[value] or 0) & (_OUTPUT | _TARGET) != _OUTPUT | _TARGET

    def follow(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if name.endswith("_like") or name.startswith("new") or name in _MAKERS:
            return
        given = args[:1] if name in _MOVES else (*args, *kwargs.values())
        operands = [it for it in _tensors(given) if self._sides[it]]
        sides, joined = [self._sides[it] for it in operands], 0
        for side in sides:
            joined |= side
        is_and = name in ("and", "iand", "logical_and") or (
            name == "mul" and all(it.dtype == torch.bool for it in operands)
        )
        if is_and and _TARGET in sides:
            joined &= ~_OUTPUT  # a part of the target's mask
        are_alike = len(sides) == 2 and sides[0] == sides[1] and operands[0] is not operands[1]
        may_pair = name in _DIAGONALS or (name in _COMPARISONS and are_alike)
        if may_pair and result.shape == (self._samples,) * 2:  # a mask of pairs of samples
            self._sides[result] = joined | _ACROSS
            return
        over = kwargs.get("dim", args[1] if len(args) > 1 else None)
        for made in _tensors((args[0] if name == "setitem" else result,)) if joined else ():
            self._sides[made] = joined
            if _joins_samples(name, operands, made, over):
                self._sides[made] = joined | _ACROSS


def _tensors(values: Any) -> list[torch.Tensor]:
    flat = (
        it for value in values for it in (value if isinstance(value, list | tuple) else [value])
    )
    return [it for it in flat if isinstance(it, torch.Tensor)]


def _joins_samples(name: str, operands: list[Any], result: torch.Tensor, over: Any) -> bool:
    """`over` is the call's second argument, which in a reduction names the dimensions."""
    if name in _PRODUCTS:
        return len(operands) > 1
    most = max(it.numel() for it in operands)
    if name in _PICKS or result.numel() == most:
        return False
    if result.numel() < most:
        dimensions = over if isinstance(over, list | tuple) else [over]
        is_over_samples = any(isinstance(it, int) and it == 0 for it in dimensions)
        return is_over_samples or result.shape[:1] != operands[0].shape[:1]
    rows = {(it.ndim, it.shape[:1]) for it in operands}
    return len(rows) > 1  # the samples were broadcast against each other
