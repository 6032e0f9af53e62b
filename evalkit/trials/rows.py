"""Some model calls as a dataset of their rows, so that they can be put into other batches."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from evalkit.batches.layout import lists_of_samples, with_arguments
from evalkit.batches.packing import Packed, pack
from evalkit.batches.padding import named_tensors, padded_lengths
from evalkit.data.plans import Plan


class Row(NamedTuple):
    call: Packed  # of (args, kwargs)
    length: int  # 1 where there are no sequences
    items: dict[Any, Any]  # its own item of each argument that is a list of samples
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
        widths = {width for _, width in self._given.values()}
        self._width = widths.pop() if len(widths) == 1 and len(calls) > 1 else 0  # of every batch

    @contextlib.contextmanager
    def trimmed(self, trims: bool) -> Iterator[None]:
        """If all calls have one width, new batches have it too, unless they are trimmed."""
        width, self._width = self._width, 0 if trims else self._width
        try:
            yield
        finally:
            self._width = width

    def _add(self, given: Packed) -> None:
        count, lists = lists_of_samples(arguments := given.unpack())
        call = pack(with_arguments(arguments, dict.fromkeys(lists))) if lists else given
        tensors, leaves = named_tensors(call.unpack()), call.leaves
        found = padded_lengths(tensors)
        found = found if found and len(found.lengths) == count else None
        lengths, width = (found.lengths.tolist(), found.width) if found else ([1] * count, 1)
        own = {at for at, it in enumerate(leaves) if _has_shape(it, count)}
        padded = {at for at in own if found and _has_shape(leaves[at], count, width)}
        if min(lengths, default=width) < width:
            row = {at: leaves[at][lengths.index(min(lengths))] for at in padded}
            self._on_the_left = bool(found and found.on_the_left)
            self._fills = {at: it[0 if self._on_the_left else -1] for at, it in row.items()}
        self.plan.append(list(range(len(self), len(self) + count)))
        self._given[tuple(self.plan[-1])] = given, width
        for number, length in enumerate(lengths):
            real = slice(width - length, None) if self._on_the_left else slice(length)
            parts = {at: leaves[at][number][real if at in padded else ...] for at in own}
            self.append(Row(call, length, {k: it[number] for k, it in lists.items()}, parts))

    def tokens(self, batch: list[int]) -> int:
        """With their padding."""
        given = self._given.get(tuple(batch))
        longest = max(self._width, *(self[it].length for it in batch))
        return len(batch) * (given[1] if given else longest)

    def width(self, plan: Plan) -> float:
        """The tokens for each row, with their padding."""
        return sum(map(self.tokens, plan)) / sum(map(len, plan))

    def size(self, index: int) -> int:
        """A measure of the work that a row needs."""
        return max((it.numel() for it in self[index].parts.values()), default=1) or 1

    def collated(self, batch: list[int]) -> Packed:
        """Padded only as far as is needed, unless it is a call as it was made."""
        if given := self._given.get(tuple(batch)):
            return given[0]
        like = self[batch[0]].call
        leaves = list(like.leaves)
        for at in self[batch[0]].parts:
            parts = [self[it].parts[at] for it in batch]
            shape = [max(sizes) for sizes in zip(*(it.shape for it in parts), strict=True)]
            if at in self._fills:
                shape[0] = max(shape[0], self._width)
            leaves[at] = torch.stack([self._padded(it, shape, at) for it in parts])
        lists = {name: [self[it].items[name] for it in batch] for name in self[batch[0]].items}
        call = Packed(like.skeleton, leaves)
        return pack(with_arguments(call.unpack(), lists)) if lists else call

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
        return len(shapes) > 1 or self.tokens(batch) > sum(self[it].length for it in batch)


def _has_shape(leaf: Any, *leading: int) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.shape[: len(leading)] == leading
