"""Whether a changed call gave the plain one's output, and whether its rows are their own."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from evalkit.batches.packing import Packed, is_array, pack, pack_to_compare
from evalkit.batches.padding import first_tensors
from evalkit.changes.catalog.skip_padding import padding_in, without_padding
from evalkit.changes.pieces import Pieces
from evalkit.trials.agreement import FLOAT32, OutputChange
from evalkit.trials.faster.calls import Live

Layout = list[tuple[int, ...]]  # for each array of an output, the order of its axes in memory
_PROBED_ROWS = 3


def difference(plain: Any, changed: Any, inputs: Any = None) -> float:
    """As a share of the largest output. With `inputs`, their padding is left out."""
    first, second = (pack_to_compare([it]) for it in (plain, changed))
    if first.skeleton != second.skeleton or [*map(_form, first.leaves)] != [
        *map(_form, second.leaves)
    ]:
        return 1.0
    if inputs is not None and (padded := padding_in(inputs)):
        first, second = (it.map(lambda x: without_padding(x, padded)) for it in (first, second))
    return _furthest(zip(first.arrays, second.arrays, strict=True))


def _form(leaf: Any) -> object:
    return (leaf.dtype, leaf.shape, getattr(leaf, "device", None)) if is_array(leaf) else id(leaf)


def _furthest(pairs: Iterator[tuple[Any, Any]]) -> float:
    found = OutputChange()
    for at, (one, other) in enumerate(pairs):
        if not (torch.is_tensor(one) and torch.equal(one, other)):
            found.add({at: one}, {at: other})
    return 0.0 if math.isnan(found.size) else found.size


def is_discrete(output: Any) -> bool:
    return any(not (it.is_floating_point() or it.is_complex()) for it in first_tensors(output))


def layout_of(output: Any) -> Layout:
    arrays = pack([output]).arrays
    return [
        it.dim_order() if torch.is_tensor(it) and not it.is_contiguous() else () for it in arrays
    ]


def laid_out(output: Any, layout: Layout) -> Any:
    """As the caller expects it, so that `.view` works where it did."""
    orders = iter(layout)

    def arranged(array: Any) -> Any:
        if not (order := next(orders, ())):
            return array.contiguous() if torch.is_tensor(array) else array
        return array.permute(order).contiguous().permute([*map(order.index, range(len(order)))])

    return pack([output]).map(arranged).unpack()[0]


def mixes_rows(live: Live) -> bool:
    """Whether an extreme last row moves the outputs of those before it.

    Like batches can hide that, as when each has the same largest value.
    """
    pieces = Pieces(live.inputs)
    if (rows := min(pieces.rows, _PROBED_ROWS)) < 2:
        return False
    few = pack([pieces.take(slice(rows))])

    def others(extreme: Callable[[torch.Tensor], Any] | None) -> list[Any]:
        output, _ = live.timed(inputs=_with_last_row(few, rows, extreme).unpack()[0])
        return [it[:-1] for it in pack([output]).arrays if it.shape[:1] == (rows,)]

    usual = others(None)
    for extreme in _extremes(live.device) if any(map(_is_a_signal, few.arrays)) else ():
        try:
            moved = others(extreme)
        except Exception:  # it checks its inputs
            continue
        if len(moved) != len(usual) or _furthest(zip(usual, moved, strict=True)) > FLOAT32:
            return True
    return False


def _extremes(device: torch.device) -> list[Callable[[torch.Tensor], Any]]:
    if device.type != "cpu":  # there a failed assertion would end the program
        return [torch.zeros_like]
    return [lambda it: 1e4 * (it + 1), lambda it: -1e4 * (it + 1), lambda it: it * math.nan]


def _is_a_signal(array: Any) -> bool:
    return torch.is_tensor(array) and (array.is_floating_point() or array.dtype == torch.uint8)


def _with_last_row(few: Packed, rows: int, extreme: Callable[[torch.Tensor], Any] | None) -> Packed:
    def changed(array: Any) -> Any:
        if not _is_a_signal(array):
            return array
        array = array.clone()
        if extreme is not None and array.shape[:1] == (rows,):
            new = extreme(array[-1].float())
            array[-1] = new if array.is_floating_point() else new.nan_to_num().clamp(0, 255)
        return array

    return few.map(changed)
