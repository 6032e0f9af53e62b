import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module

from evalkit.base.torch_private import intercepting_calls
from evalkit.batches.packing import is_array, is_plain, pack
from evalkit.batches.padding import Padded, named_tensors, padded_lengths
from evalkit.changes.change import Alters, Call, Change, DoesNotFit, Job, Seen
from evalkit.changes.pieces import Pieces, by_rows, joined

_CALL_COST, _CALL_COST_ON_A_GPU = 96, 2048  # of one more call, in tokens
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
        if any(torch.is_tensor(it) and not it.equal(without_padding(it, padded)) for it in outputs):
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
    tokens = sum(len(rows) * width for rows, width in _groups(padded.lengths))
    return tokens / len(padded.lengths) / padded.width


def without_padding(array: Any, padded: Padded) -> Any:
    """With zeros for the padding, along each axis that may have a place for each step."""
    if not torch.is_tensor(array) or array.shape[:1] != padded.lengths.shape:
        return array
    steps = torch.arange(padded.width, device=array.device)
    is_padding = steps >= padded.lengths.to(array.device)[:, None]
    for axis in (at for at, size in enumerate(array.shape) if at and size == padded.width):
        shape = [size if at in (0, axis) else 1 for at, size in enumerate(array.shape)]
        array = array.masked_fill(is_padding.view(shape), 0)
    return array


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
            return _in_groups(run, pieces, padded)
        except DoesNotFit:
            _pooling.add(module)
    with _skipping_in(it for it in module.children() if next(it.parameters(), None) is not None):
        return run(*args, **kwargs)


def _in_groups(run: Callable[..., Any], pieces: Pieces, padded: Padded) -> Any:
    groups = _groups(padded.lengths)
    if len(groups) == 1:  # only a second width shows which axes of an output are the steps
        groups.append((groups[0][0][:1], groups[0][1] + 1))
    outputs = []
    for rows, width in groups:
        args, kwargs = pieces.take(rows, (padded.width, width))
        outputs.append(by_rows(run(*args, **kwargs), len(rows)))
    widths = [width for _, width in groups]
    for at in (at for at, it in enumerate(outputs[0].leaves) if is_array(it)):
        parts = _padded([it.leaves[at] for it in outputs], widths, padded.width)
        for output, part in zip(outputs, parts, strict=True):
            output.leaves[at] = part
    order = [row for rows, _ in groups for row in rows]
    back = torch.tensor(order[: pieces.rows]).argsort()
    return joined(outputs).map(lambda it: it[back]).unpack()[0]


def _padded(parts: list[torch.Tensor], widths: list[int], width: int) -> list[torch.Tensor]:
    """With zeros, along each axis that has a place for each step."""
    axes = [list(sizes) for sizes in zip(*(it.shape[1:] for it in parts), strict=True)]
    if not all(sizes == widths or len(set(sizes)) == 1 for sizes in axes):
        raise DoesNotFit("Its output is not one item for each step.")
    ends = (
        [n for sizes in axes[::-1] for n in (0, width - own if sizes == widths else 0)]
        for own in widths
    )
    return list(map(torch.nn.functional.pad, parts, ends))


def _groups(of_rows: torch.Tensor) -> list[tuple[list[int], int]]:
    """Rows and their longest length, short ones first. A new group has to repay its call."""
    groups: list[tuple[list[int], int]] = []
    lengths, cost = of_rows.tolist(), _CALL_COST if of_rows.is_cpu else _CALL_COST_ON_A_GPU
    ordered = sorted(range(len(lengths)), key=lambda it: -lengths[it])
    for done, row in enumerate(ordered):
        if groups:
            rows, width = groups[-1]
            saved = (width - lengths[row]) * (len(ordered) - done)
            if saved < cost or lengths[row] > 0.75 * width:
                rows.append(row)
                continue
        groups.append(([row], max(lengths[row], 1)))
    return groups[::-1]
