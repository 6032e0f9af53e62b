"""`shard`: deals whole batches out to the ranks, with nothing padded or dropped."""

import copy
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from numbers import Number
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from evalkit.base.errors import EvalkitWarning, InputError
from evalkit.distributed.audit import Pass
from evalkit.distributed.mailbox import Mailbox, in_process_group
from evalkit.workers import shipping
from evalkit.workers.packing import is_array, pack

T = TypeVar("T")


def shard(batches: Iterable[T], *, presharded: bool = False) -> "Shard[T]":
    """This rank's batches: number `step * world_size + rank` of the serial run, for each step.

    A DataLoader follows rank 0's batch plan, and each rank loads only its own. Any other iterable
    must give every rank the same batches, unless it is `presharded` and deals them out itself.
    Without a process group, there is one rank.
    """
    if not isinstance(batches, Iterable) and not _is_indexed(batches):
        raise InputError(f"shard() needs batches to iterate over, not a {type(batches).__name__}.")
    if isinstance(batches, Shard):
        return batches
    planned = _is_planned(batches) and not presharded
    return (SizedShard if planned or _is_indexed(batches) else Shard)(batches, presharded)


def serial_length(batches: Any) -> int | None:
    """How many batches a run in one process would have, if that can be told."""
    try:
        return len(_serial_sampler(batches) if _is_planned(batches) else batches)
    except TypeError:
        return None


def _is_planned(batches: object) -> bool:
    return isinstance(batches, DataLoader) and not isinstance(batches.dataset, IterableDataset)


def _is_indexed(batches: object) -> bool:
    """A list, or a map-style dataset whose items are batches."""
    dataset = hasattr(batches, "__getitem__") and not isinstance(batches, Iterable)
    return isinstance(batches, Sequence) or (dataset and isinstance(batches, Sized))


def _position() -> tuple[int, int]:
    distributed = torch.distributed
    return (distributed.get_rank(), distributed.get_world_size()) if in_process_group() else (0, 1)


class Shard(Generic[T]):
    latest: ClassVar[Pass | None] = None  # the pass that last gave a batch, in this process

    def __init__(self, source: Iterable[T], presharded: bool) -> None:
        self.source, self._presharded = source, presharded
        self.audited = True  # a pool that it feeds checks that no batch was left out
        self._loader: Any = None
        self._plan: list[Any] = []

    def __iter__(self) -> Iterator[T]:
        this = Pass()
        return self._counted(self._own(this, *_position()), this)

    def _counted(self, batches: Iterator[T], this: Pass) -> Iterator[T]:
        for batch in batches:
            this.yielded += 1
            Shard.latest = this if self.audited else None
            yield batch
        this.share = this.yielded
        if not this.yielded and self.audited:
            Shard.latest = this

    def _own(self, this: Pass, rank: int, world_size: int) -> Iterator[T]:
        source: Any = self.source
        if self._presharded:
            return iter(source)
        if isinstance(source, DataLoader) and _is_planned(source):
            return self._planned(source, this, rank, world_size)
        if _is_indexed(source):
            own = range(rank, len(source), world_size)
            this.share, this.total = len(own), len(source)
            return (source[at] for at in own)
        return _in_turns(source, this, rank, world_size)

    def _planned(
        self, loader: DataLoader[Any], this: Pass, rank: int, world_size: int
    ) -> Iterator[T]:
        shares = None
        if rank == 0:
            plan = _serial_plan(loader)
            shares = [(plan[other::world_size], len(plan)) for other in range(world_size)]
        own = Mailbox.next("plan").scatter(shares) if world_size > 1 else (plan, len(plan))
        self._plan[:], this.total = own
        this.share = len(self._plan)
        _report_changes(loader)
        if self._loader is None:  # one copy for all passes, so that persistent workers persist
            self._loader = copy.copy(loader)
            sampler = "sampler" if loader.batch_sampler is None else "batch_sampler"
            vars(self._loader).update({sampler: self._plan, "_iterator": None, "in_order": True})
        return iter(self._loader)


class SizedShard(Shard[T]):
    def __len__(self) -> int:
        source, (rank, world_size) = self.source, (0, 1) if self._presharded else _position()
        assert isinstance(source, Sized)
        if not self._presharded and isinstance(source, DataLoader):
            source = _serial_sampler(source)
        return len(range(rank, len(source), world_size))


def _padding_sampler(loader: DataLoader[Any]) -> object | None:
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    return sampler if isinstance(sampler, DistributedSampler) else None


def _serial_sampler(loader: DataLoader[Any]) -> Any:
    """What gives the indices of each batch in a run with one process."""
    batches: Any = loader.batch_sampler
    padding: Any = _padding_sampler(loader)
    if padding is None:
        return loader.sampler if batches is None else batches
    everything: Any = range(len(loader.dataset))  # type: ignore[arg-type]
    if batches is None:
        return everything
    if type(batches) is BatchSampler:
        return BatchSampler(everything, batches.batch_size, batches.drop_last)
    batches = copy.copy(batches)
    batches.sampler = everything
    return batches


def _serial_plan(loader: DataLoader[Any]) -> list[Any]:
    # A DataLoader draws its workers' seed first, so a shuffle only matches the serial one after it.
    torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    return [copy.copy(indices) for indices in _serial_sampler(loader)]


def _report_changes(loader: DataLoader[Any]) -> None:
    if _padding_sampler(loader) is not None:
        warnings.warn(
            "shard() replaced this loader's DistributedSampler, which repeats or drops samples "
            "to even out the ranks. Every sample is now scored once. Remove it to silence this.",
            EvalkitWarning,
            stacklevel=5,
        )
    if getattr(loader.batch_sampler, "drop_last", False):
        warnings.warn(
            "This loader has drop_last=True, so the samples of a last, short batch are not "
            "scored, as in a serial run. Set drop_last=False to score them all.",
            EvalkitWarning,
            stacklevel=5,
        )


def _in_turns(source: Iterable[T], this: Pass, rank: int, world_size: int) -> Iterator[T]:
    count = 0
    for count, batch in enumerate(source, 1):
        if count == 1 and world_size > 1:
            this.fingerprint = _fingerprint(batch)
        if (count - 1) % world_size == rank:
            yield batch
    this.total = count


def _fingerprint(value: Any, depth: int = 8) -> int:
    """Of the values in a batch. Its pickle would not do: equal batches need not pickle alike."""
    if is_array(value):
        return zlib.crc32(shipping.dumps([value.shape, pack(value).arrays]))
    if isinstance(value, Number | str | bytes):
        return zlib.crc32(ascii(value).encode())
    parts: Any = value if isinstance(value, Mapping | Sequence) else getattr(value, "__dict__", ())
    parts = parts.values() if isinstance(parts, Mapping) else parts
    return zlib.crc32(repr([_fingerprint(part, depth - 1) for part in parts if depth]).encode())


class PassWatcher:
    """Links a pool's updates to the passes that their batches came from."""

    def __init__(self) -> None:
        self._before = Shard.latest
        self._yielded_before = self._before.yielded if self._before else 0
        self._passes: list[Pass] = []

    def note(self) -> None:
        latest = Shard.latest
        stale = latest is self._before and latest and latest.yielded == self._yielded_before
        if latest is not None and not stale and all(latest is not it for it in self._passes):
            self._passes.append(latest)

    def seen(self) -> list[Pass]:
        latest = Shard.latest  # one that had nothing for this rank led to no update
        if not self._passes and latest is not None and latest.share == 0:
            self.note()
        return self._passes
