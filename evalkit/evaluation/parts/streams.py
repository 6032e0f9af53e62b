"""A random draw from a source that can only be read in order. All of it is read."""

import itertools
import math
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral
from typing import Any

from evalkit.batches.packing import copy_array, pack
from evalkit.data.rebuilding import is_plain_loader, loading


def has_samples(source: Any) -> bool:
    """Whether they can be had before they are put into batches."""
    return is_plain_loader(source) and source.batch_sampler is not None


class DrawnStream:
    """Its samples in the loader's batch size, or else its whole batches, in their own order."""

    def __init__(self, source: Any, subset: Any, seed: int, size: Callable[[Any], int]) -> None:
        self._source, self._subset, self._seed, self._size = source, subset, seed, size
        self.read = self.taken = 0

    def __iter__(self) -> Iterator[Any]:
        loader = self._source
        if not has_samples(loader):
            yield from self._chosen(loader, self._size)
            return
        # As tensors, each sample on its way from a worker would hold a file descriptor.
        collate = _pickled if loader.num_workers else list
        lists = loading(loader, loader.batch_sampler, collate_fn=collate, pin_memory=False)
        chosen = self._chosen(itertools.chain.from_iterable(lists), lambda sample: 1)
        samples = map(pickle.loads, chosen) if loader.num_workers else chosen
        while batch := list(itertools.islice(samples, loader.batch_sampler.batch_size)):
            yield loader.collate_fn(batch)

    def _chosen(self, items: Iterable[Any], size: Callable[[Any], int]) -> Iterator[Any]:
        chance = random.Random(int(self._seed))
        self.read = self.taken = 0
        if isinstance(self._subset, Integral):
            yield from self._reservoir(items, size, chance)
            return
        spare = []
        for item, is_drawn in zip(items, _draws(float(self._subset), chance), strict=False):
            self.read += 1
            if is_drawn:
                self.taken += 1
                yield _copied(item)
            elif not self.taken and not chance.randrange(self.read):
                spare = [_copied(item)]
        if not self.taken:  # the stream was shorter than one draw
            self.taken = len(spare)
            yield from spare

    def _reservoir(
        self, items: Iterable[Any], size: Callable[[Any], int], chance: random.Random
    ) -> list[Any]:
        kept: list[tuple[int, Any]] = []
        room = 0
        for self.read, item in enumerate(items, 1):
            room = room or -(-int(self._subset) // size(item))
            if len(kept) < room:
                kept.append((self.read, _copied(item)))
            elif (slot := chance.randrange(self.read)) < room:
                kept[slot] = self.read, _copied(item)
        self.taken = len(kept)
        return [item for _, item in sorted(kept)]


def _draws(share: float, chance: random.Random) -> Iterator[bool]:
    """Each short stretch gives its share, so that the count is close wherever the stream ends."""
    size, owed = math.ceil(4 / share), chance.random()
    while True:
        count, owed = divmod(owed + share * size, 1)
        drawn = set(chance.sample(range(size), int(count)))
        yield from (at in drawn for at in range(size))


def _copied(item: Any) -> Any:
    """A stream may fill the same buffer again."""
    return pack((item,)).map(copy_array).unpack()[0]


def _pickled(samples: list[Any]) -> list[bytes]:
    return [pickle.dumps(_copied(it)) for it in samples]
