"""`shard` for frameworks, which trust `len` and need every rank to take equal steps."""

import contextlib
from collections.abc import Iterator
from typing import Any

from evalkit.base.errors import EvalkitError, InputError
from evalkit.base.random_state import RandomState, may_rewind
from evalkit.batches.packing import pack
from evalkit.data.loaders import length_of
from evalkit.distributed.audit import Pass
from evalkit.distributed.shard_assignment import Share, Step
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
        return IndexedSteps(loader, presharded, *where)
    if sized and length_of(loader) is not None:
        return _SizedStream(loader, presharded, *where)
    return stream


def is_real(loader: Any, step: int) -> bool:
    """Whether the batch of that step is to be scored, and is no filler."""
    return not isinstance(loader, EqualSteps) or loader.is_real(step)


def begin_epoch(loader: Any) -> None:
    """Every rank must call this. Iterating never waits for the others, so one may do it alone."""
    if isinstance(loader, IndexedSteps):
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

    def is_real(self, step: int) -> bool:
        return self.real is None or step < self.real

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


class IndexedSteps(EqualSteps):
    """The ranks compare their data at once, since a framework asks for the length first."""

    __slots__ = ("_is_new", "_length", "_steps")
    _wants_given = False  # whether `_steps_of` reads `Share.given`

    def __init__(self, source: Any, presharded: bool, rank: int, world_size: int) -> None:
        super().__init__(source, presharded, rank, world_size)
        self._steps, self._is_new = self._assigned(), True
        self._length = len(self._steps)

    def _assigned(self) -> list[Step]:
        """Training must get the random numbers that it would get with the framework's loader."""
        with contextlib.ExitStack() as undo:
            if may_rewind():
                undo.callback(RandomState.current().restore)
            return self._steps_of(self._prepared.assign(self._world_size, self._wants_given))

    def _steps_of(self, share: Share) -> list[Step]:
        count = share.most
        if self._prepared.presharded and not share.even:  # ranks given uneven steps keep them
            count = min(share.most, length_of(self.source) or 0)
        elif share.most and not share.spare:
            raise InputError(
                "This rank has no samples, so it cannot take as many steps as the others. Give "
                "every rank the whole dataset, and it will be shared out."
            )
        fillers = share.spare * (count - len(share.plan))
        return [*(Step(it, True) for it in share.plan), *(Step(it, False) for it in fillers)]

    def __len__(self) -> int:
        return self._length

    def is_real(self, step: int) -> bool:
        return step < len(self._steps) and self._steps[step].is_real

    def assign_again(self) -> None:
        if not self._is_new:
            self._steps = self._assigned()
        self._is_new = False
        if any(step.is_real for step in self._steps[self._length :]):
            raise InputError(
                f"This loader's length was {self._length} batches, and now it has "
                f"{len(self._steps)}. The loop would stop early. Keep its length the same in "
                "every epoch, or have the framework reload it."
            )

    def __iter__(self) -> Iterator[Any]:
        yield from self._prepared.load([step.entry for step in self._steps])
