"""Sources that can only be read in order, and the checks that the ranks' streams fit together.

No rank waits for a check. Each posts what it has read, and the last to do so compares.
"""

import itertools
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from evalkit.base.errors import InputError
from evalkit.base.loader_wrappers import unwrap
from evalkit.batches.counting import count_samples
from evalkit.batches.fingerprints import field_fingerprints, fingerprint, sample_fingerprints
from evalkit.data.indexed import warn
from evalkit.data.loaders import length_of
from evalkit.distributed.audit import Pass
from evalkit.distributed.mailbox import Mailbox

T = TypeVar("T")

_REMEMBERED = 1024  # samples, to tell real data from a few values that repeat
_ENDLESS_AFTER = 8  # batches beyond twice its length


def in_turns(source: Iterable[T], this: Pass, rank: int | None, world_size: int) -> Iterator[T]:
    """Every n-th batch, or without a `rank` all. Every rank must read the same whole stream."""
    box = Mailbox.next("stream") if world_size > 1 else None
    count, read = 0, _Fields()
    for count, batch in enumerate(source, 1):
        if box is not None:
            read.add(batch)
            if count.bit_count() == 1:  # a loop may stop early, so not only at the end
                _check_alike(box.post_and_collect(str(count), read), this, ended=False)
        if count == 1 and rank:
            this.spare = [batch]
        if rank in (None, (count - 1) % world_size):
            this.spare = []
            yield batch
            this.raise_any_problem()  # by now a framework has begun the epoch, and can end it
    this.total = count
    if box is not None:
        _check_alike(box.post_and_collect("end", read), this, ended=True)
    this.raise_any_problem()


def _chained(so_far: int, batch: Any, count: int) -> int:
    return zlib.crc32(fingerprint(batch, read_devices=count == 1).to_bytes(4), so_far)


class _Fields:
    """A running hash of each field of a stream's batches."""

    def __init__(self) -> None:
        self.count = 0
        self.hashes: dict[str, int] = {}
        self.changes: Counter[str] = Counter()  # batches in which it differs from the one before
        self._last: dict[str, int | None] = {}

    def add(self, batch: Any) -> None:
        self.count += 1
        fields = field_fingerprints(batch, read_devices=self.count == 1)
        for name, value in fields.items():
            self.hashes[name] = zlib.crc32((value or 0).to_bytes(4), self.hashes.get(name, 0))
            self.changes[name] += value != self._last.get(name)
        self._last = fields


def _check_alike(posted: list[_Fields], this: Pass, ended: bool) -> None:
    """Fields may differ, as random augmentation makes them, if another tells the batches apart."""
    if not posted:
        return
    first = posted[0]
    equal = [
        n for n, value in first.hashes.items() if all(it.hashes.get(n) == value for it in posted)
    ]
    same_length = all(it.count == first.count for it in posted)
    if same_length and len(equal) == len(first.hashes):
        return
    telling = first.count > 2 and any(first.changes[name] > 0.9 * first.count for name in equal)
    if ended and same_length and telling:
        warn(
            "Some fields of the ranks' streams differ, and others are equal. evalkit takes them to "
            "be one stream with random augmentation. If each rank has its own samples, pass "
            "presharded=True."
        )
    elif ended or not equal:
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


def refuse_padding(source: Any, presharded: bool) -> None:
    """A wrapper around a DataLoader often shows its sampler."""
    sampler = getattr(source, "sampler", None) if presharded else None
    if isinstance(sampler, DistributedSampler) and sampler.total_size != length_of(sampler.dataset):
        raise InputError(_PADDED)


def extra_batches(loader: Any) -> int:
    """Each worker of a stream can end in a short batch, and `len` counts only one."""
    loader = unwrap(loader)[0]
    streams = isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset)
    return max(0, loader.num_workers - 1) if streams else 0


def up_to_its_length(batches: Iterable[T], loader: Any) -> Iterator[T]:
    """A stream may have no end, and use its length to say what an epoch is."""
    length, extra, iterator = length_of(loader), extra_batches(loader), iter(batches)
    if length is None:
        yield from iterator
        return
    missing = (length_of(loader.dataset) or 0) if extra else 0  # samples
    for count, batch in enumerate(iterator, 1):
        if extra:
            missing -= count_samples(*(batch if isinstance(batch, list) else [batch])) or 0
        yield batch
        if count >= length + extra or (count >= length and missing <= 0):
            break
    beyond = sum(1 for _ in itertools.islice(iterator, length + _ENDLESS_AFTER))
    problem = f"This stream says that its length is {length} batches, but it has more."
    if beyond == length + _ENDLESS_AFTER:
        warn(f"{problem} It seems to have no end, so only that many are scored.")
    elif beyond:
        raise InputError(
            f"{problem} Correct its __len__, and check that each loader worker reads only its own "
            "part."
        )
