"""The rows of some model calls, put into other batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from evalkit.batches.packing import Packed
from evalkit.batches.padding import first_tensors, named_tensors, padded_lengths


class Call(NamedTuple):
    arguments: Packed  # of (args, kwargs)
    rows: list[tuple[int, int]]  # for each, the call and the row that it first came from
    work: int  # tokens with their padding, or else rows


def as_given(calls: Sequence[Packed]) -> list[Call]:
    def one(number: int, call: Packed) -> Call:
        tensors = [it for it in first_tensors(call.unpack()) if it.ndim]
        rows = len(tensors[0]) if tensors else 1
        return Call(call, [(number, row) for row in range(rows)], rows)

    return [one(number, call) for number, call in enumerate(calls)]


def repeated(call: Call, size: int) -> Call:
    """A larger batch of the same rows."""
    rows = len(call.rows)
    times = max(1, size // rows)

    def repeat(array: Any) -> Any:
        return torch.cat([array] * times) if _has_shape(array, rows) else array

    return Call(call.arguments.map(repeat), call.rows * times, rows * times)


class _Row(NamedTuple):
    name: tuple[int, int]
    length: int
    parts: list[Any]  # its own part of each leaf, without padding


def sorted_by_length(calls: Sequence[Call]) -> tuple[list[Call], list[Call]] | None:
    """The calls with their work in tokens, and the same rows sorted and padded anew."""
    rows, before, fills, on_the_left = [], [], {}, False
    for call in calls:
        if (found := padded_lengths(named_tensors(call.arguments.unpack()))) is None:
            return None
        lengths, width, leaves = found[0].tolist(), found[1], call.arguments.leaves
        before.append(call._replace(work=len(lengths) * width))
        if len(leaves) != len(calls[0].arguments.leaves) or len(lengths) != len(call.rows):
            return None
        padded = {at for at, it in enumerate(leaves) if _has_shape(it, len(lengths), width)}
        shortest = lengths.index(min(lengths))
        if lengths[shortest] < width:
            on_the_left = _is_padded_on_the_left(
                [leaves[at][shortest] for at in padded], min(lengths)
            )
            fills = {at: leaves[at][shortest, 0 if on_the_left else -1] for at in padded}
        for row, length in enumerate(lengths):
            real = slice(width - length, None) if on_the_left else slice(length)
            parts = [
                it[row, real] if at in padded else it[row] if _has_shape(it, len(lengths)) else None
                for at, it in enumerate(leaves)
            ]
            rows.append(_Row(call.rows[row], length, parts))
    rows.sort(key=lambda row: -row.length)
    size, like = len(calls[0].rows), calls[0].arguments
    groups = (rows[at : at + size] for at in range(0, len(rows), size))
    return (before, [_joined(it, like, fills, on_the_left) for it in groups]) if fills else None


def _has_shape(leaf: Any, *leading: int) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.shape[: len(leading)] == leading


def _is_padded_on_the_left(row: list[torch.Tensor], length: int) -> bool:
    """Only a mask can tell, as ids that repeat at the start may be real."""
    masks = [it for it in row if it.ndim == 1 and int(it.count_nonzero()) == length]
    return bool(masks) and not masks[0][0]


def _joined(rows: list[_Row], like: Packed, fills: dict[int, Any], on_the_left: bool) -> Call:
    width, leaves = rows[0].length, list(like.leaves)

    def padded(part: torch.Tensor, fill: torch.Tensor) -> torch.Tensor:
        padding = fill.expand(width - len(part), *part.shape[1:])
        return torch.cat([padding, part] if on_the_left else [part, padding])

    for at, first in enumerate(rows[0].parts):
        if first is not None:
            parts = [row.parts[at] for row in rows]
            leaves[at] = torch.stack([padded(it, fills[at]) if at in fills else it for it in parts])
    return Call(Packed(like.skeleton, leaves), [row.name for row in rows], width * len(rows))
