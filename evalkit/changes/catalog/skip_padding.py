import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module

from evalkit.base.torch_private import intercepting_calls
from evalkit.batches.packing import Packed, is_array, is_plain, pack
from evalkit.batches.padding import Padded, named_tensors, padded_lengths
from evalkit.changes.change import Alters, Call, Change, DoesNotFit, Job, Seen
from evalkit.changes.pieces import Pieces, by_rows, joined

_CALL_COST = 96  # what one more call costs, in tokens
_WORTH_IT, _PROMISING = 0.85, 0.6  # the share of the tokens that is left
_pooling: "weakref.WeakSet[Module]" = weakref.WeakSet()  # they give a loss, or the like


class SkipPadding(Change):
    """Run each batch in groups of like length, cut to that length. It needs a mask or lengths.
    What the model gives for the padding changes."""

    name, default, alters = "skip_padding", False, Alters.ROUNDING
    separates_rows, can_be_tuned, is_usual = True, False, False
    kind_of_finding = "padding"

    @classmethod
    def values(cls, job: Job) -> Iterable[bool]:
        return [True] if job.length else []

    @classmethod
    def for_a_call(cls, seen: Seen) -> Iterable[Change]:
        if (padded := padding_in(seen.inputs)) is None or share_left(padded) > _WORTH_IT:
            return []
        outputs = pack([seen.output]).arrays
        if any(_has_steps(it, padded) and it[~_real(padded)].any() for it in outputs):
            raise DoesNotFit("Its output shows the padding. tune() can tell if the scores do.")
        return [cls(True)]

    def is_promising(self, seen: Seen) -> bool:
        return (padded := padding_in(seen.inputs)) is not None and share_left(padded) < _PROMISING

    @contextlib.contextmanager
    def on_call(self, call: Call, model: Any, device: torch.device) -> Iterator[Call]:
        with _skipping_in([model] if isinstance(model, Module) else []):
            yield call

    def for_good(self, device: str) -> str:
        return "Sort the samples by length, and pad each batch only to its longest."


def padding_in(inputs: Any) -> Padded | None:
    """Only what a mask or the lengths declare, at the end of the sequences."""
    tensors = named_tensors(inputs)
    masks = [
        (("mask",), it) for path, it in tensors[1:] if type(path[-1]) is int and _is_a_mask(it)
    ]
    found = padded_lengths([*tensors, *masks])
    return found if found and found.is_declared and not found.on_the_left else None


def _is_a_mask(tensor: torch.Tensor) -> bool:
    """For one that is passed without a name."""
    is_a_table = tensor.ndim == 2 and tensor.numel() and is_plain(tensor)
    return bool(is_a_table and (tensor[:, 0] == 1).all() and (tensor == tensor.bool()).all())


def share_left(padded: Padded) -> float:
    lengths = padded.lengths.tolist()
    return sum(len(rows) * width for rows, width in _groups(lengths)) / len(lengths) / padded.width


def without_padding(array: Any, padded: Padded) -> Any:
    """The real steps, if it has an item for each step."""
    return array[_real(padded).to(array.device)] if _has_steps(array, padded) else array


def _has_steps(array: Any, padded: Padded) -> bool:
    return torch.is_tensor(array) and array.shape[:2] == (len(padded.lengths), padded.width)


def _real(padded: Padded) -> torch.Tensor:
    return torch.arange(padded.width, device=padded.lengths.device) < padded.lengths[:, None]


@contextlib.contextmanager
def _skipping_in(modules: Iterable[Module]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for module in modules:
            undo.enter_context(intercepting_calls(module, functools.partial(_skipping, module)))
        yield


def _skipping(module: Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """If its output cannot be joined, the first of its parts to get the mask are cut instead."""
    padded, pieces = padding_in((args, kwargs)), Pieces((args, kwargs))
    if padded is None or len(padded.lengths) != pieces.rows or share_left(padded) > _WORTH_IT:
        return run(*args, **kwargs)
    if module not in _pooling:
        try:
            return _in_groups(module, run, pieces, padded)
        except DoesNotFit:
            _pooling.add(module)
    with _skipping_in(it for it in module.children() if next(it.parameters(), None) is not None):
        return run(*args, **kwargs)


def _in_groups(module: Module, run: Callable[..., Any], pieces: Pieces, padded: Padded) -> Any:
    # An output's axis is taken for the steps if it has their number, so no width is a layer's.
    taken = {size for it in module.parameters() for size in it.shape}
    outputs, order, widths = list[Packed](), list[int](), list[int]()
    for rows, longest in _groups(padded.lengths.tolist()):
        width = next((it for it in range(longest, padded.width) if it not in taken), padded.width)
        args, kwargs = pieces.take(rows, (padded.width, width))
        outputs.append(by_rows(run(*args, **kwargs), len(rows)))
        order, widths = order + rows, [*widths, width]
    for at, first in enumerate(outputs[0].leaves):
        parts = list(zip(outputs, widths, strict=True))
        if is_array(first) and all(it.leaves[at].shape[1:2] == (width,) for it, width in parts):
            for it, width in parts:
                ends = (0, 0) * (first.ndim - 2) + (0, padded.width - width)
                it.leaves[at] = torch.nn.functional.pad(it.leaves[at], ends)
    if any(
        len({it.shape[1:] for it in each}) > 1
        for each in zip(*(it.arrays for it in outputs), strict=False)
    ):
        raise DoesNotFit("Its output has steps on another axis.")
    back = torch.tensor(order).argsort()
    return joined(outputs).map(lambda it: it[back]).unpack()[0]


def _groups(lengths: list[int]) -> list[tuple[list[int], int]]:
    """Rows and their longest length, short ones first. A new group has to repay its call."""
    groups: list[tuple[list[int], int]] = []
    ordered = sorted(range(len(lengths)), key=lambda it: -lengths[it])
    for done, row in enumerate(ordered):
        if groups:
            rows, width = groups[-1]
            saved = (width - lengths[row]) * (len(ordered) - done)
            if saved < _CALL_COST or lengths[row] > 0.75 * width:
                rows.append(row)
                continue
        groups.append(([row], max(lengths[row], 1)))
    return groups[::-1]
