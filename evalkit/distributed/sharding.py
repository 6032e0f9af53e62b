"""`shard`: shares whole batches out among the ranks, so that each sample is loaded once."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from evalkit.base.errors import InputError
from evalkit.base.loader_wrappers import Shared, through, unwrap
from evalkit.base.torch_private import LOADER_ITERATOR
from evalkit.batches.transfer import move_batch
from evalkit.data.indexed import Indexed, IndexedLoader, indexed, warn
from evalkit.data.loaders import length_of
from evalkit.data.rebuilding import opened
from evalkit.distributed import streams
from evalkit.distributed.audit import Pass, PassLog
from evalkit.distributed.mailbox import in_process_group
from evalkit.distributed.shard_assignment import Share, assign

T = TypeVar("T")


def shard(batches: Iterable[T], *, presharded: bool = False) -> "Shard[T]":
    """This rank's batches. Together, the ranks get every sample once.

    Every rank must iterate it, since that is when they compare their data. Until then, `len`
    assumes what `presharded` says. Without a process group, there is one rank.

    - The same DataLoader or list: rank `r` loads only batches `r`, `r + world_size`, ... of rank
      0's order. The split and padding of a `DistributedSampler` or of accelerate are undone first.
    - One dataset with another sampler or `Subset` on each rank: each keeps its own batches, less
      padding and the samples that another rank has.
    - The same stream: every rank reads all of it, and keeps its share. It must shuffle alike on
      every rank. If it augments at random, some field must still be equal on all ranks and change
      from batch to batch, as labels do.
    - Data of its own on each rank, or a stream that splits itself: pass `presharded=True`. Ranks
      that turn out to hold the same dataset still share it out.

    Your own loop over it does not keep the ranks in step, so use `evaluate` for a sharded model.
    """
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise InputError(f"shard() needs batches to iterate over, not a {type(batches).__name__}.")
    if isinstance(batches, Shard):
        return batches
    return (Shard if Source(batches, presharded).indexed is None else SizedShard)(
        batches, presharded
    )


def source_of(batches: Any, presharded: bool) -> "Source":
    """A shard's own, whose loader may have persistent workers."""
    return batches._prepared if isinstance(batches, Shard) else Source(batches, presharded)


def serial_length(batches: Any) -> int | None:
    """About how many batches a run in one process would have, if that can be told."""
    source = Source(batches, False).indexed
    return length_of(batches if source is None else source)


def position() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if in_process_group() else (0, 1)


class Source:
    """What a user passed as batches, without the wrappers that hide its samples."""

    def __init__(self, batches: Any, presharded: bool) -> None:
        self.loader, self._wrappers, self._device, self.presharded = opened(batches, presharded)
        self.indexed: Indexed | None = indexed(self.loader, on_ranks=True)
        # Without anything to take off, a wrapper is iterated as usual, and can resume an iterator.
        self._as_given = batches if self.loader is unwrap(batches)[0] else None

    def assign(self, world_size: int, with_given: bool = False) -> Share:
        assert self.indexed is not None
        if world_size > 1:
            return assign(self.indexed, self.presharded, with_given)
        plan = self.indexed.plan()
        self.indexed.warn_of_changes()
        return Share(plan, len(plan), len(plan), True, plan[:1])

    def load(self, plan: list[Any]) -> Iterator[Any]:
        assert self.indexed is not None
        return self._wrapped(self.indexed.load(plan))

    def stream(
        self, this: Pass, rank: int, world_size: int, bounded: bool = False, whole: bool = False
    ) -> Iterator[Any]:
        """A `bounded` stream ends at its length, as it would under a framework.

        A `whole` one gives the other ranks' batches too.
        """
        batches = self._wrapped(self.loader) if self._as_given is None else self._as_given
        streams.refuse_padding(batches, self.presharded and world_size > 1)
        if bounded:
            batches = streams.up_to_its_length(batches, self.loader)
        if self.presharded and world_size > 1:
            return streams.own_stream(batches, this)
        return streams.in_turns(batches, this, None if whole else rank, world_size)

    def _wrapped(self, batches: Iterable[Any]) -> Iterator[Any]:
        if (device := self._device) is not None and device.type != "cpu":
            batches = (move_batch(batch, device) for batch in batches)
        return through(self._wrappers, batches)

    def __iter__(self) -> Iterator[Any]:
        """This rank's batches, for a loop that is sure to score each of them."""
        rank, world_size = position()
        if self.indexed is None:
            return self.stream(Pass(), rank, world_size)
        return self.load(self.assign(world_size).plan)


class Shard(Shared[T]):
    __slots__ = ("_prepared",)

    def __init__(self, source: Iterable[T], presharded: bool) -> None:
        super().__init__(source, presharded)
        self._prepared = Source(source, presharded)

    def around(self, source: Iterable[T]) -> "Shard[T]":
        return shard(source, presharded=self.presharded)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source, self.presharded)

    def _holder_of(self, name: str) -> Any:
        """The workers that a framework may shut down belong to our copy of the loader."""
        loader = self._prepared.indexed
        if (
            name == LOADER_ITERATOR
            and isinstance(loader, IndexedLoader)
            and loader.running is not None
        ):
            return loader.running
        return self.source

    def __iter__(self) -> Iterator[T]:
        this = Pass()
        return self._announced(self._prepared.stream(this, *position()), this)

    def _announced(self, batches: Iterator[T], this: Pass) -> Iterator[T]:
        PassLog.announce(this)
        for batch in batches:
            PassLog.announce(this)
            yield batch


class SizedShard(Shard[T]):
    """Until the ranks have compared their data, `len` assumes what `presharded` says of it."""

    __slots__ = ("_length", "_promised")

    def __init__(self, source: Iterable[T], presharded: bool) -> None:
        super().__init__(source, presharded)
        self._length: int | None = None
        self._promised: int | None = None

    def __len__(self) -> int:
        if self._length is not None:
            return self._length
        rank, world_size = position()
        if self.presharded:
            self._promised = len(self.source)  # type: ignore[arg-type]
        else:
            self._promised = len(range(rank, len(self._prepared.indexed), world_size))  # type: ignore[arg-type]
        return self._promised

    def __iter__(self) -> Iterator[T]:
        share = self._prepared.assign(position()[1])
        self._length, promised, self._promised = len(share.plan), self._promised, None
        if promised is not None and promised < self._length and not self.presharded:
            warn(
                f"len() of this shard was {promised}, but the data is already split among the "
                f"ranks, and this rank has {self._length} batches. A loop that trusts len() would "
                "stop early. Pass presharded=True."
            )
        this = Pass(None if self.presharded else share.total)
        return self._announced(self._prepared.load(share.plan), this)
