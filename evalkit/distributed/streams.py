"""Sources that can only be read in order, and the checks that the ranks' streams fit together.

No rank waits for a check. Each posts what it has read, and the last to do so compares.
"""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import DistributedSampler

from evalkit.base.errors import InputError
from evalkit.base.loaders import length_of
from evalkit.batches.fingerprints import fingerprint, sample_fingerprints
from evalkit.distributed.audit import Pass
from evalkit.distributed.mailbox import Mailbox

T = TypeVar("T")

_REMEMBERED = 1024  # samples, to tell real data from a few values that repeat


def in_turns(source: Iterable[T], this: Pass, rank: int, world_size: int) -> Iterator[T]:
    """Every n-th batch. Every rank reads the whole stream, so all must read the same one."""
    box = Mailbox.next("stream") if world_size > 1 else None
    count = so_far = 0
    for count, batch in enumerate(source, 1):
        if box is not None:
            so_far = _chained(so_far, batch, count)
            if count.bit_count() == 1:  # a loop may stop early, so not only at the end
                _check_alike(box.post_and_collect(str(count), so_far), this)
        if count == 1 and rank:
            this.spare = [batch]
        if (count - 1) % world_size == rank:
            this.spare = []
            yield batch
            this.raise_any_problem()  # by now a framework has begun the epoch, and can end it
    this.total = count
    if box is not None:
        _check_alike(box.post_and_collect("end", (count, so_far)), this)
    this.raise_any_problem()


def _chained(so_far: int, batch: Any, count: int) -> int:
    return zlib.crc32(fingerprint(batch, read_devices=count == 1).to_bytes(4), so_far)


def _check_alike(posted: list[Any], this: Pass) -> None:
    if len(set(posted)) > 1:
        this.problem = (
            "The ranks did not see the same batches, so sharing them out would skip or repeat "
            "samples. "
            "If the source already gives each rank its own batches, pass presharded=True. "
            "Otherwise make it give every rank the same batches in the same order."
        )


class _Contents(NamedTuple):
    samples: int
    ordered: int
    unordered: int
    different: int  # among the first samples
    first: list[int]  # the samples of the first batch
    last: int


def own_stream(source: Iterable[T], this: Pass) -> Iterator[T]:
    """All batches of a stream that is said to give each rank its own."""
    _refuse_padding(source)
    box = Mailbox.next("stream")
    samples = ordered = unordered = 0
    first: list[int] = []
    hashes, seen = [0], set()
    for count, batch in enumerate(source, 1):
        ordered = _chained(ordered, batch, count)
        hashes = sample_fingerprints(batch) or [fingerprint(batch, read_devices=count == 1)]
        first = first or hashes
        unordered += sum(value * value for value in hashes)
        seen.update(hashes[: max(0, _REMEMBERED - samples)])
        samples += len(hashes)
        yield batch
    contents = _Contents(samples, ordered, unordered, len(seen), first, hashes[-1])
    this.problem = _overlap(box.post_and_collect("end", contents))
    this.raise_any_problem()


def _overlap(streams: list[_Contents]) -> str:
    """Equal values are no proof of equal samples where a few values make up all of the data."""
    varied = [it for it in streams if it.different > 1 or it.samples == 1]
    distinct = [it for it in varied if it.different > max(2, min(it.samples, _REMEMBERED) * 0.9)]
    in_order, in_any_order = [it.ordered for it in varied], [it.unordered for it in distinct]
    if any(len(set(hashes)) < len(hashes) for hashes in (in_order, in_any_order)):
        return (
            "With presharded=True each rank must have its own samples, but two ranks read the same "
            "ones. Leave out presharded=True, and the batches will be shared out."
        )
    starts = {value: rank for rank, it in enumerate(distinct) for value in it.first}
    padded = any(starts.get(it.last, rank) != rank for rank, it in enumerate(distinct))
    return _PADDED if padded and len({it.samples for it in streams}) == 1 else ""


_PADDED = (
    "With presharded=True each rank must have its own samples, but this source repeats or drops "
    "some to even out the ranks, as a DistributedSampler does. Pass the DataLoader itself, so that "
    "every sample can be scored once."
)


def _refuse_padding(source: Any) -> None:
    """A wrapper around a DataLoader often shows its sampler."""
    sampler = getattr(source, "sampler", None)
    if isinstance(sampler, DistributedSampler) and sampler.total_size != length_of(sampler.dataset):
        raise InputError(_PADDED)
