"""Some model calls as a dataset of their rows, so that they can be put into other batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from evalkit.batches.packing import Packed
from evalkit.batches.padding import named_tensors, padded_lengths
from evalkit.data.plans import Plan


class Row(NamedTuple):
    call: Packed  # of (args, kwargs)
    length: int  # 1 where there are no sequences
    parts: dict[int, torch.Tensor]  # its own part of each leaf that has rows, without padding


class Rows(list[Row]):
    """`plan` has the calls as they were made."""

    def __init__(self, calls: Sequence[Packed]) -> None:
        self.plan: Plan = []
        self._given: dict[tuple[int, ...], tuple[Packed, int]] = {}
        self._fills: dict[int, torch.Tensor] = {}  # what each padded leaf is padded with
        self._on_the_left = False
        for call in calls:
            self._add(call)

    def _add(self, call: Packed) -> None:
        tensors, leaves = named_tensors(call.unpack()), call.leaves
        count = next((len(it) for _, it in tensors if it.ndim), 1)
        found = padded_lengths(tensors)
        found = found if found and len(found[0]) == count else None
        lengths, width = (found[0].tolist(), found[1]) if found else ([1] * count, 1)
        own = {at for at, it in enumerate(leaves) if _has_shape(it, count)}
        padded = {at for at in own if found and _has_shape(leaves[at], count, width)}
        if min(lengths, default=width) < width:
            row = {at: leaves[at][lengths.index(min(lengths))] for at in padded}
            self._on_the_left = _is_padded_on_the_left(list(row.values()), min(lengths))
            self._fills = {at: it[0 if self._on_the_left else -1] for at, it in row.items()}
        self.plan.append(list(range(len(self), len(self) + count)))
        self._given[tuple(self.plan[-1])] = call, width
        for number, length in enumerate(lengths):
            real = slice(width - length, None) if self._on_the_left else slice(length)
            parts = {at: leaves[at][number][real if at in padded else ...] for at in own}
            self.append(Row(call, length, parts))

    def tokens(self, batch: list[int]) -> int:
        """With their padding."""
        _, width = self._given.get(tuple(batch)) or (None, max(self[it].length for it in batch))
        return len(batch) * width

    def collated(self, batch: list[int]) -> Packed:
        """Padded only to its longest row, unless it is a call as it was made."""
        if given := self._given.get(tuple(batch)):
            return given[0]
        like = self[batch[0]].call
        leaves = list(like.leaves)
        for at in self[batch[0]].parts:
            parts = [self[it].parts[at] for it in batch]
            shape = [max(sizes) for sizes in zip(*(it.shape for it in parts), strict=True)]
            leaves[at] = torch.stack([self._padded(it, shape, at) for it in parts])
        return Packed(like.skeleton, leaves)

    def _padded(self, part: torch.Tensor, shape: list[int], at: int) -> torch.Tensor:
        """Where no call was padded, a mask gets its other value, and all else zeros."""
        if list(part.shape) == shape:
            return part
        is_mask = part.dtype == torch.bool and part.numel()
        usual = ~part.flatten()[-1] if is_mask else part.new_zeros(())
        whole = self._fills.get(at, usual).expand(shape).clone()
        start = shape[0] - len(part) if self._on_the_left else 0
        whole[start:][tuple(map(slice, part.shape))] = part
        return whole

    def is_padded(self, batch: list[int]) -> bool:
        shapes = {tuple(it.shape for it in self[index].parts.values()) for index in batch}
        return len(shapes) > 1


def _has_shape(leaf: Any, *leading: int) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.shape[: len(leading)] == leading


def _is_padded_on_the_left(row: list[torch.Tensor], length: int) -> bool:
    """Only a mask can tell, as ids that repeat at the start may be real."""
    masks = [it for it in row if it.ndim == 1 and int(it.count_nonzero()) == length]
    return bool(masks) and not masks[0][0]
