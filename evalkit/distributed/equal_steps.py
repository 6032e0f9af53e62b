"""`shard` for frameworks, which trust `len` and need every rank to take equal steps."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from evalkit.base.errors import InputError
from evalkit.base.loaders import length_of, unwrap
from evalkit.distributed.audit import Pass
from evalkit.distributed.shard_assignment import Share
from evalkit.distributed.sharding import Shard, position


def for_framework(loader: Any, distributed: bool, presharded: bool, sized: bool = False) -> Any:
    """What a framework should iterate in place of `loader`. Every rank must call this.

    A stream loses its length, which may be too short, unless it has to be `sized`.
    """
    if isinstance(loader, EqualSteps) or not (distributed or _miscounts(loader)):
        return loader
    where = position() if distributed else (0, 1)
    stream = EqualSteps(loader, presharded, *where)
    if stream.is_indexed:
        return _IndexedShard(loader, presharded, *where)
    if sized and length_of(loader) is not None:
        return _SizedStream(loader, presharded, *where)
    return stream


def is_real(loader: Any, step: int) -> bool:
    """Whether the batch of that step is to be scored, and is no filler."""
    return not isinstance(loader, EqualSteps) or loader.real is None or step < loader.real


def _extra_batches(loader: Any) -> int:
    """Each worker of a stream can end in a short batch, and `len` counts only one."""
    loader = unwrap(loader)[0]
    streams = isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset)
    return max(0, loader.num_workers - 1) if streams else 0


def _miscounts(loader: Any) -> bool:
    return _extra_batches(loader) > 0 and length_of(loader) is not None


class EqualSteps(Shard[Any]):
    """This rank's batches, and then fillers until it has taken as many steps as any other."""

    __slots__ = ("_rank", "_world_size", "real")

    def __init__(self, source: Any, presharded: bool, rank: int, world_size: int) -> None:
        super().__init__(source, presharded)
        self._rank, self._world_size = rank, world_size
        self.real: int | None = None  # steps of this pass that are no fillers, once that is known

    def __reduce__(self) -> tuple[Any, ...]:
        return _itself, (self.source,)  # another process has another rank

    @property
    def is_indexed(self) -> bool:
        return self._prepared.indexed is not None

    def __iter__(self) -> Iterator[Any]:
        self.real, this, steps, last = None, Pass(), 0, []
        for batch in self._prepared.stream(this, self._rank, self._world_size):
            self._check_length(steps)
            steps, last = steps + 1, [batch]
            yield batch
        self.real = steps
        if this.total is not None and steps * self._world_size < this.total:
            yield from last or this.spare

    def _check_length(self, step: int) -> None:
        """The framework would have stopped at the length, and the stream may have no end."""
        own = self._prepared.presharded
        index = step if own else step * self._world_size + self._rank
        length = length_of(self._prepared.loader)
        if length is not None and index >= length + _extra_batches(self._prepared.loader):
            raise InputError(
                f"This stream says that its length is {length} batches, but it has more. Correct "
                "its __len__, and check that each loader worker reads only its own part."
            )


def _itself(source: Any) -> Any:
    return source


class _SizedStream(EqualSteps):
    __slots__ = ()

    def __len__(self) -> int:
        length = len(self._prepared.loader)
        return length if self._prepared.presharded else -(-length // self._world_size)


class _IndexedShard(EqualSteps):
    """The ranks compare their data at once, since a framework asks for the length first."""

    __slots__ = ("_next", "_steps")

    def __init__(self, source: Any, presharded: bool, rank: int, world_size: int) -> None:
        super().__init__(source, presharded, rank, world_size)
        self._next: Share | None = self._prepared.assign(world_size)
        self._steps = self._steps_for(self._next)

    def _steps_for(self, share: Share) -> int:
        if self._prepared.presharded:  # ranks that were given uneven steps keep them
            given = length_of(self.source)
            return max(len(share.plan), min(share.most, given or 0))
        if share.most and not share.spare:
            raise InputError(
                "This rank has no samples, so it cannot take as many steps as the others. Give "
                "every rank the whole dataset, and it will be shared out."
            )
        return share.most

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        share, self._next = self._next or self._prepared.assign(self._world_size), None
        if len(share.plan) > self._steps:
            raise InputError(
                f"This loader's length was {self._steps} batches, and now it has "
                f"{len(share.plan)}. The loop would stop early. Keep its length the same in every "
                "epoch, or have the framework reload it."
            )
        self.real, last = len(share.plan), []
        for batch in self._prepared.load(share.plan):
            last = [batch]
            yield batch
        if fillers := self._steps - self.real:
            last = last or list(self._prepared.load(share.spare))
            yield from itertools.islice(itertools.cycle(last), fillers)
