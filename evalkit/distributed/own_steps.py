"""Scores each sample once, in a loop whose steps are the user's own code.

Such a step logs, collects and joins collectives, so it must get no filler batch, and no rank may
take fewer steps than it would without evalkit.

    Without evalkit                  The step gets                   What is scored
    the samples are split            the same split, less padding    all but a batch of pure padding
    every rank runs every batch      every batch                     each batch on one rank
    `shard` shares the batches out   this rank's batches             all of them
"""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from evalkit.base.loader_wrappers import unwrap
from evalkit.data.accelerate import unprepared
from evalkit.data.indexed import Indexed
from evalkit.data.loaders import length_of
from evalkit.distributed.audit import Pass
from evalkit.distributed.equal_steps import EqualSteps, IndexedSteps, for_framework
from evalkit.distributed.shard_assignment import Share, Step
from evalkit.distributed.sharding import Shard, Source, position


def for_users_steps(
    loader: Any, distributed: bool, presharded: bool, *, splits: bool = False, sized: bool = False
) -> Any:
    """What a framework should iterate in place of `loader`. Every rank must call this.

    `splits` says that the framework would give a DataLoader a DistributedSampler.
    """
    if isinstance(loader, EqualSteps) or not distributed or position()[1] == 1:
        return for_framework(loader, distributed, presharded, sized)
    source, inner = Source(loader, presharded), unwrap(loader)[0]
    is_prepared = unprepared(inner).whole
    if source.indexed is not None:
        is_split = is_prepared or source.indexed.is_split_by_torch()
        return _Indexed(loader, presharded, is_split or (splits and isinstance(loader, DataLoader)))
    if is_prepared or source.presharded:  # which have no fillers but those of accelerate
        return for_framework(loader, distributed, presharded, sized)
    kind = _SizedStream if sized and length_of(loader) is not None else _Stream
    return kind(loader, presharded, *position())


def _is_shard(loader: Any) -> bool:
    return isinstance(unwrap(loader)[0], Shard)


class _Stream(EqualSteps):
    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        where, whole = (self._rank, self._world_size), not _is_shard(self.source)
        return self._prepared.stream(Pass(), *where, bounded=True, whole=whole)

    def is_real(self, step: int) -> bool:
        return _is_shard(self.source) or step % self._world_size == self._rank


class _SizedStream(_Stream):
    __slots__ = ()

    def __len__(self) -> int:
        return len(self.source)  # type: ignore[arg-type]


class _Indexed(IndexedSteps):
    __slots__ = ("_is_split",)
    _wants_given = True

    def __init__(self, source: Any, presharded: bool, is_split: bool) -> None:
        self._is_split = is_split
        super().__init__(source, presharded, *position())

    def _steps_of(self, share: Share) -> list[Step]:
        if share.turns == 1:
            return list(share.given)
        plan, indexed = [step.entry for step in share.given], self._prepared.indexed
        if _is_shard(self.source):
            return [Step(entry, True) for entry in share.plan]
        if self._is_split and indexed is not None:
            return _split(plan, indexed, share.turn, share.turns)
        return [Step(entry, at % share.turns == share.turn) for at, entry in enumerate(plan)]


def _split(plan: list[Any], source: Indexed, turn: int, turns: int) -> list[Step]:
    """As a DistributedSampler does. Padding stays only where it is a batch of its own."""
    sampler = getattr(source.loader, "batch_sampler", None)
    if type(sampler) is not BatchSampler:
        entries = plan if sampler is None else _halved(plan, source, -len(plan) % turns)
        steps = range(turn, len(entries) + -len(entries) % turns, turns)
        return [Step(entries[at % len(entries)], at < len(entries)) for at in steps]
    samples, size = [index for entry in plan for index in entry], sampler.batch_size
    own = samples[turn::turns]
    batches = [Step(own[at : at + size], True) for at in range(0, len(own), size)]
    if len(own) % size == 0 and len(own) * turns < len(samples):
        batches.append(Step([samples[(turn + len(own) * turns) % len(samples)]], False))
    return batches


def _halved(plan: list[Any], source: Indexed, more: int) -> list[Any]:
    """A batch sampler's own batches, of which the last are cut in two to make `more` of them."""
    entries, at = list(plan), len(plan) - 1
    while more and at >= 0:
        if (half := len(indices := source.indices(entries[at])) // 2) > 0:
            entries[at : at + 1], more, at = (indices[:half], indices[half:]), more - 1, at + 1
        else:
            at -= 1
    return entries
