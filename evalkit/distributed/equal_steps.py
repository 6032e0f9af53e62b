"""`shard` for frameworks, which trust `len` and need every rank to take equal steps."""

import contextlib
from collections.abc import Iterator
from typing import Any

from evalkit.base.errors import EvalkitError, InputError
from evalkit.base.loaders import length_of
from evalkit.base.random_state import RandomState, may_rewind
from evalkit.batches.packing import pack
from evalkit.distributed.audit import Pass
from evalkit.distributed.shard_assignment import Share
from evalkit.distributed.sharding import Shard, position
from evalkit.distributed.streams import extra_batches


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


def begin_epoch(loader: Any) -> None:
    """Every rank must call this. Iterating never waits for the others, so one may do it alone."""
    if isinstance(loader, _IndexedShard):
        loader.assign_again()


def _miscounts(loader: Any) -> bool:
    return extra_batches(loader) > 0 and length_of(loader) is not None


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
        self.real, this, steps, last = None, Pass(), 0, None
        try:
            for batch in self._prepared.stream(this, self._rank, self._world_size, bounded=True):
                # The step may change the batch's containers, so a filler needs its own.
                steps, last = steps + 1, pack(batch) if self._rank else None
                yield batch
        except EvalkitError:
            # Lightning fetches once before the epoch begins. Only then can the others be told.
            self.real = steps
            yield from this.spare
            raise
        self.real = steps
        if this.total is not None and steps * self._world_size < this.total:
            yield from this.spare if last is None else [last.unpack()]


def _itself(source: Any) -> Any:
    return source


class _SizedStream(EqualSteps):
    __slots__ = ()

    def __len__(self) -> int:
        length = len(self._prepared.loader)
        return length if self._prepared.presharded else -(-length // self._world_size)


class _IndexedShard(EqualSteps):
    """The ranks compare their data at once, since a framework asks for the length first."""

    __slots__ = ("_is_new", "_share", "_steps")

    def __init__(self, source: Any, presharded: bool, rank: int, world_size: int) -> None:
        super().__init__(source, presharded, rank, world_size)
        self._share, self._is_new = self._assigned(), True
        self._steps = self._steps_for(self._share)

    def _assigned(self) -> Share:
        """Training must get the random numbers that it would get with the framework's loader."""
        with contextlib.ExitStack() as undo:
            if may_rewind():
                undo.callback(RandomState.current().restore)
            return self._prepared.assign(self._world_size)

    def _steps_for(self, share: Share) -> int:
        if (
            self._prepared.presharded and not share.even
        ):  # ranks that were given uneven steps keep them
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

    def assign_again(self) -> None:
        if not self._is_new:
            self._share = self._assigned()
        self._is_new = False
        if len(self._share.plan) > self._steps:
            raise InputError(
                f"This loader's length was {self._steps} batches, and now it has "
                f"{len(self._share.plan)}. The loop would stop early. Keep its length the same in "
                "every epoch, or have the framework reload it."
            )

    def __iter__(self) -> Iterator[Any]:
        plan, self.real = self._share.plan, len(self._share.plan)
        yield from self._prepared.load(plan + self._share.spare * (self._steps - len(plan)))
