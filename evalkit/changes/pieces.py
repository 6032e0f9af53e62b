"""Runs a call on some of its rows at a time, and joins the outputs."""

from collections.abc import Sequence
from typing import Any

import torch

from evalkit.batches.layout import Arguments, lists_of_samples, with_arguments
from evalkit.batches.packing import Packed, is_array, pack
from evalkit.changes.change import DoesNotFit

_NO_ROWS = "Its output has a part that is not one row for each sample, such as a loss."


class Pieces:
    """A call's arguments. A tensor or a list has rows if it is as long as the batch."""

    def __init__(self, arguments: Arguments) -> None:
        self.rows, lists = lists_of_samples(arguments)
        self._lists = lists
        self._rest = pack(with_arguments(arguments, dict.fromkeys(lists)))

    def take(self, rows: slice | list[int], width: tuple[int, int] | None = None) -> Arguments:
        """`width` has the length of the sequences, and the length to cut them to."""

        def part(array: Any) -> Any:
            if array.shape[:1] != (self.rows,):
                return array
            if width is not None and array.shape[1:2] == width[:1]:
                array = array[:, : width[1]]
            return array[rows]

        numbers = range(self.rows)[rows] if isinstance(rows, slice) else rows
        lists = {name: [it[at] for at in numbers] for name, it in self._lists.items()}
        return with_arguments(self._rest.map(part).unpack(), lists)


def by_rows(output: Any, rows: int) -> Packed:
    """Packed, if each of its arrays has that many rows."""
    packed = pack([output])
    arrays = packed.arrays
    if not arrays or not all(torch.is_tensor(it) and it.shape[:1] == (rows,) for it in arrays):
        raise DoesNotFit(_NO_ROWS)
    return packed


def joined(outputs: Sequence[Packed]) -> Packed:
    if len({it.skeleton for it in outputs}) > 1:
        raise DoesNotFit(_NO_ROWS)
    columns = zip(*(it.leaves for it in outputs), strict=True)
    return Packed(
        outputs[0].skeleton, [torch.cat(it) if is_array(it[0]) else it[0] for it in columns]
    )
