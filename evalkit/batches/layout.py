"""Where the samples are in a model's arguments, if they are not the rows of every tensor."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from evalkit.batches.padding import first_tensors
from evalkit.batches.walking import leaves

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Transposed(dict[Any, torch.Tensor]):
    """Holds one tensor, under the name of its argument."""


class _Unpacked(dict[str, torch.Tensor]):
    """Holds the padded steps and their lengths."""


def is_time_first(arguments: Arguments, batch_size: int | None) -> bool:
    """Going by the loader's batch size, or by an argument that has each sequence's length."""
    tensors = [it for it in _values(arguments) if _is_plain(it)]
    if not tensors or tensors[0].ndim != (3 if tensors[0].is_floating_point() else 2):
        return False
    steps, rows = tensors[0].shape[:2]
    vectors = (it for it in tensors if it.shape == (rows,) and it.is_cpu and it.numel())
    return steps != rows and (rows == batch_size or any(it.max() == steps for it in vectors))


def is_packed(arguments: Arguments) -> bool:
    return any(isinstance(it, PackedSequence) for it in _values(arguments))


def rows_first(arguments: Arguments, time_first: bool) -> Arguments:
    tensors = (it for it in _values(arguments) if _is_plain(it) and it.ndim > 1)
    rows = next((it.size(1) for it in tensors), None) if time_first else None

    def turned(name: Any, value: Any) -> Any:
        if isinstance(value, PackedSequence):
            steps, lengths = pad_packed_sequence(value, batch_first=True)
            return _Unpacked(steps=steps, lengths=lengths)
        if rows and _is_plain(value) and value.shape[1:2] == (rows,) and "pad" not in str(name):
            return _Transposed({name: value.transpose(0, 1)})
        return value

    return _each(turned, arguments)


def as_given(arguments: Arguments) -> Arguments:
    def turned_back(name: Any, value: Any) -> Any:
        if isinstance(value, _Unpacked):
            return pack_padded_sequence(value["steps"], value["lengths"], True, False)
        return value[name].transpose(0, 1).contiguous() if type(value) is _Transposed else value

    return _each(turned_back, arguments)


def lists_of_samples(arguments: Arguments) -> tuple[int, dict[Any, list[Any]]]:
    """The number of samples, and the arguments that are lists with an item for each."""
    args, tensors = arguments[0], first_tensors(arguments)
    count = next((len(it) for it in tensors if it.ndim), 1)
    if args and type(args[0]) is list and tensors and tensors[0].ndim == 3:  # a detector's images
        count = len(args[0])
    named = (*enumerate(args), *arguments[1].items())
    return count, {name: it for name, it in named if type(it) is list and len(it) == count}


def fields_of(batch: Any) -> Counter[Any]:
    """How many tensors it has of each rank and dtype, and how many other things."""
    first = (leaf for _, leaf in itertools.islice(leaves(batch, width=12), 64))
    return Counter((it.ndim, it.dtype) if torch.is_tensor(it) else None for it in first)


def with_arguments(arguments: Arguments, changes: dict[Any, Any]) -> Arguments:
    """By their positions or their names."""
    return _each(changes.get, arguments)


def _is_plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_nested


def _values(arguments: Arguments) -> list[Any]:
    return [*arguments[0], *arguments[1].values()]


def _each(function: Callable[[Any, Any], Any], arguments: Arguments) -> Arguments:
    args, kwargs = arguments
    named = {name: function(name, it) for name, it in kwargs.items()}
    return tuple(function(at, it) for at, it in enumerate(args)), named
