"""Which samples are scored, in which batches, and to which block each batch belongs."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, Subset

from evalkit.base.checks import duration, whole_number
from evalkit.base.errors import InputError
from evalkit.base.loaders import length_of
from evalkit.base.random_state import fixed_seed
from evalkit.base.torch_private import loader_copy
from evalkit.batches.counting import count_samples
from evalkit.distributed.gather_scatter import Rounds
from evalkit.distributed.indexed import Indexed, warn
from evalkit.distributed.mailbox import Mailbox
from evalkit.distributed.sharding import Source
from evalkit.experiments.rebatching import batch_size_of, chunks, with_loader
from evalkit.experiments.settings import Settings

BLOCKS = 20
_IN_TURNS = bytes(range(BLOCKS))
_SORTED_TOGETHER = 8  # batches, under a time limit


@dataclass(frozen=True)
class Wanted:
    """The options of `evaluate` that this package serves."""

    subset: Any
    time_limit: float | None
    seed: int
    intervals: bool
    ids: Callable[[Any], Any] | None

    def __post_init__(self) -> None:
        duration("time_limit", self.time_limit)
        whole_number("seed", self.seed, 0)
        subset: Any = self.subset
        is_share = isinstance(subset, Real) and 0 < float(subset) <= 1
        good = is_share or (isinstance(subset, Integral) and int(subset) >= 1)
        if subset is not None and (isinstance(subset, bool) or not good):
            raise InputError(
                f"subset must be a share such as 0.1, or a number of samples, not {subset!r}."
            )
        if not isinstance(self.intervals, bool):
            raise InputError(f"intervals must be True or False, not {self.intervals!r}.")
        if self.ids is not None and not callable(self.ids):
            raise InputError(
                "ids must be a function that gives a batch's ids, such as "
                f"lambda batch: batch['name'], not a {type(self.ids).__name__}."
            )

    @property
    def is_limited(self) -> bool:
        return self.subset is not None or self.time_limit is not None

    @property
    def needs_blocks(self) -> bool:
        return self.is_limited or self.intervals

    def how_many(self, total: int, samples_each: int = 1) -> int:
        if self.subset is None:
            return total
        share = not isinstance(self.subset, Integral)
        wanted = max(1, round(self.subset * total)) if share else -(-self.subset // samples_each)
        return min(total, int(wanted))


@dataclass(frozen=True)
class Draw:
    batches: Any
    unit: str  # what was drawn: "samples", "batches", or "" for nothing
    total: int | None  # of those, or of the batches
    plan: list[list[Any]] | None = None  # for each batch, its samples' places in the data
    blocks: bytes = _IN_TURNS  # of each batch; it repeats
    stride: int = 1  # a time limit may end the run after a multiple of this many batches
    digest: int = 0  # of which samples are in which block
    first: "First | None" = None


def drawn(
    given: Any, rebuilt: Any, settings: Settings, wanted: Wanted, count: Any, ranks: str
) -> Draw:
    """`rebuilt` is `given` under the settings. `ranks` is "", "shared" or "presharded"."""
    source = Source(given, False).indexed
    if source is not None and not wanted.needs_blocks:
        source = Source(rebuilt, False).indexed
    entries = None if source is None or ranks == "presharded" else _entries(source, bool(ranks))
    if source is None or entries is None:
        if wanted.is_limited and (source is not None or ranks == "presharded"):
            raise InputError(
                "subset= and time_limit= draw from all of the data, and here each rank has its "
                "own. Give every rank the same loader, and it will be shared out."
            )
        return _of_a_stream(rebuilt, wanted, count)
    if not wanted.needs_blocks:
        plan = [source.indices(entry) for entry in entries]
        return Draw(_loading(rebuilt, entries), "", len(entries), plan)
    sampler = getattr(source.loader, "batch_sampler", None)
    if type(sampler) is BatchSampler or (sampler and (settings.batch_size or settings.sort_by)):
        return _of_samples(source, entries, rebuilt, settings, wanted)
    return _of_batches(source, entries, rebuilt, wanted, count)


def _entries(source: Indexed, on_ranks: bool) -> list[Any] | None:
    """The batches of a whole run. None if the ranks have different samples."""
    with fixed_seed():
        entries = source.plan()
    if source.loader is not None and source.loader.drop_last:
        source.warn_of_changes()
    if not on_ranks:
        return entries
    rounds, keys = Rounds(Mailbox.next("draw")), set(source.population(entries))
    same = rounds.agree(_digest(sorted(map(repr, keys))), lambda every: len(set(every)) == 1)
    return rounds.broadcast(entries) if same else None


def _of_samples(
    source: Indexed, entries: list[Any], rebuilt: Any, settings: Settings, wanted: Wanted
) -> Draw:
    """The blocks depend only on the seed, so that runs with other settings can be paired."""
    assert source.loader is not None
    indices, dataset = [it for entry in entries for it in entry], source.loader.dataset
    places = _shuffled(indices, wanted.seed)[: wanted.how_many(len(indices))]
    size = settings.batch_size or batch_size_of(source.loader) or 1
    stride = _SORTED_TOGETHER if settings.sort_by and wanted.time_limit is not None else 1
    if wanted.time_limit is None:
        # In the loader's own order, as that may keep samples of one length together.
        groups = [sorted(places[block::BLOCKS]) for block in range(BLOCKS)]
    else:  # the run may end after any group
        size = max(1, min(size, len(places) // (BLOCKS * stride)))
        groups = chunks(places, size * stride)
    plan, blocks, digest = [], [], 0
    for at, group in enumerate(groups):
        members = [indices[place] for place in group]
        digest = _digest(sorted(map(repr, members)), digest)
        if (key := settings.sort_by) is not None:
            members.sort(key=lambda index: key(dataset[index]), reverse=True)
        batches = chunks(members, size)
        plan += batches
        blocks += [at % BLOCKS] * len(batches)
    batches = _loading(rebuilt, plan)
    return Draw(batches, "samples", len(indices), plan, bytes(blocks or [0]), stride, digest)


def _of_batches(
    source: Indexed, entries: list[Any], rebuilt: Any, wanted: Wanted, count: Any
) -> Draw:
    """The source makes its own batches, which may have a meaning, so they stay whole."""
    places, each = _shuffled(entries, wanted.seed), 1
    if isinstance(wanted.subset, Integral) and entries:
        with fixed_seed():
            each = _size(next(iter(_loading(rebuilt, [entries[places[0]]]))), count)
    places = places[: wanted.how_many(len(entries), each)]
    block_of = {place: at % BLOCKS for at, place in enumerate(places)}
    places = sorted(places) if wanted.time_limit is None else places
    chosen = [entries[place] for place in places]
    plan, blocks = list(map(source.indices, chosen)), bytes(map(block_of.__getitem__, places))
    digest = _digest([*sorted(zip(map(repr, plan), blocks, strict=True))])
    return Draw(
        _loading(rebuilt, chosen), "batches", len(entries), plan, blocks or b"\0", 1, digest
    )


def _of_a_stream(batches: Any, wanted: Wanted, count: Any) -> Draw:
    total, first = length_of(batches), None
    if wanted.is_limited:
        warn(
            "This source can only be read from its start, so its first batches are scored, and "
            "the score may be biased. For a random draw, use a dataset with __getitem__."
        )
    if isinstance(wanted.subset, Integral):
        batches = first = First(batches, int(wanted.subset), lambda batch: _size(batch, count))
    elif wanted.subset is not None:
        if total is None:
            raise InputError(
                f"subset={wanted.subset} is a share, and this source has no length. Pass a number "
                "of samples, such as subset=1000."
            )
        batches = first = First(batches, wanted.how_many(total), lambda batch: 1)
    return Draw(batches, "", total, first=first)


class First:
    """A stream's batches, until their sizes add up to `enough`."""

    def __init__(self, source: Any, enough: int, size: Callable[[Any], int]) -> None:
        self._source, self._enough, self._size = source, enough, size
        self.ran_out = False

    def __iter__(self) -> Iterator[Any]:
        left = self._enough
        for batch in self._source:
            left -= self._size(batch)
            yield batch
            if left <= 0:
                return
        self.ran_out = True


def _size(batch: Any, count: Any) -> int:
    parts = batch if isinstance(batch, tuple | list) else (batch,)
    if (size := count(batch) if count else count_samples(*parts)) is None:
        raise InputError(
            "subset= is a number of samples, and this batch's shapes do not tell how many it has. "
            "Pass count=, or a share such as subset=0.1."
        )
    return max(1, size)


def _shuffled(items: list[Any], seed: int) -> list[int]:
    """Their places. The order in which a loader happens to give them plays no part."""
    keys = items if all(type(it) is int for it in items) else list(map(repr, items))
    order = np.argsort(np.array(keys), kind="stable")
    return order[np.random.RandomState(seed).permutation(len(items))].tolist()  # frozen by NumPy


def _loading(batches: Any, entries: list[Any]) -> Any:
    def cut(loader: Any) -> Any:
        if not isinstance(loader, DataLoader):
            return Subset(loader, entries)
        role = "sampler" if loader.batch_sampler is None else "batch_sampler"
        return loader_copy(loader, **{role: entries}, persistent_workers=False, in_order=True)

    return with_loader(batches, cut, on_ranks=True)


def _digest(values: list[Any], start: int = 0) -> int:
    return zlib.crc32(repr(values).encode(), start)
