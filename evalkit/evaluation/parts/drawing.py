"""Which samples a subset or a time limit scores, and in which batches."""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from torch.utils.data import BatchSampler

from evalkit.base.checks import duration, whole_number
from evalkit.base.errors import InputError
from evalkit.base.loader_wrappers import is_shared
from evalkit.base.random_state import fixed_seed
from evalkit.batches.counting import count_samples
from evalkit.changes.settings import Settings, changes_in, planned
from evalkit.data.indexed import Indexed, indexed
from evalkit.data.loaders import length_of
from evalkit.data.plans import chunks, indices_in, shuffled_places
from evalkit.data.rebuilding import batch_size_of, loading, opened, with_loader
from evalkit.distributed.gather_scatter import Rounds
from evalkit.distributed.mailbox import Mailbox
from evalkit.evaluation.parts.streams import DrawnStream, has_samples

_SORTED_TOGETHER = 8  # batches, under a time limit


@dataclass(frozen=True)
class Wanted:
    """The options of `evaluate` that this package serves."""

    subset: Any
    time_limit: float | None
    seed: int
    intervals: bool
    ids: Callable[[Any], Any] | None
    groups: Callable[[Any], Any] | None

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
        for name, function in (("ids", self.ids), ("groups", self.groups)):
            if function is not None and not callable(function):
                raise InputError(
                    f"{name} must be a function that gives a batch's {name}, such as "
                    f"lambda batch: batch['name'], not a {type(function).__name__}."
                )

    @property
    def needs_intervals(self) -> bool:
        return self.intervals or (self.subset, self.time_limit, self.groups) != (None, None, None)

    def takes_all(self, samples: int | None) -> bool:
        """Whether nothing is left to draw, from data that has at most that many."""
        if self.time_limit is not None:
            return False
        if isinstance(self.subset, Integral):
            return samples is not None and int(self.subset) >= samples
        return self.subset in (None, 1.0)

    def how_many(self, total: int, samples_each: int = 1) -> int:
        if self.subset is None:
            return total
        share = not isinstance(self.subset, Integral)
        wanted = max(1, round(self.subset * total)) if share else -(-self.subset // samples_each)
        return min(total, int(wanted))


@dataclass(frozen=True)
class Draw:
    batches: Any
    unit: str = ""  # what was drawn: "samples", "batches", or nothing
    total: int | None = None  # of those
    plan: list[Any] | None = None  # what `source` loads for each batch
    source: Indexed | None = None
    stride: int = 1  # a time limit may end the run after a multiple of this many batches
    stream: DrawnStream | None = None


def drawn(
    given: Any,
    rebuilt: Any,
    settings: Settings,
    wanted: Wanted,
    count: Any,
    *,
    distributed: bool,
    presharded: bool,
) -> Draw:
    """`rebuilt` is `given` under the settings."""
    if wanted.takes_all(None):
        return Draw(rebuilt)
    whole = opened(given, presharded)
    source = indexed(whole.loader, on_ranks=distributed or is_shared(given))
    if source is None and not whole.presharded:
        return _of_a_stream(rebuilt, wanted, count)
    sampler: Any = getattr(whole.loader, "batch_sampler", None)
    is_usual = type(sampler) is BatchSampler
    is_alone = not (distributed or presharded)  # a rank's sampler may have only its own samples
    if is_usual and is_alone and wanted.takes_all(length_of(sampler.sampler)):
        return Draw(rebuilt)
    entries = None if source is None or presharded else _entries(source, distributed)
    if source is None or entries is None:
        raise InputError(
            "subset= and time_limit= draw from all of the data, and here each rank has its "
            "own. Give every rank the same loader, and it will be shared out."
        )
    if is_usual or (sampler is not None and (settings.batch_size or settings.sort_by)):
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
    digest = zlib.crc32(repr(sorted(map(repr, keys))).encode())
    same = rounds.agree(digest, lambda every: len(set(every)) == 1)
    return rounds.broadcast(entries) if same else None


def _of_samples(
    source: Indexed, entries: list[Any], rebuilt: Any, settings: Settings, wanted: Wanted
) -> Draw:
    assert source.loader is not None
    indices = indices_in(entries)
    places = shuffled_places(indices, wanted.seed)[: wanted.how_many(len(indices))]
    size = settings.batch_size or batch_size_of(source.loader) or 1
    stride = _SORTED_TOGETHER if settings.sort_by and wanted.time_limit is not None else 1
    # Without a time limit they keep the loader's order, which may keep like samples together.
    runs = [sorted(places)] if wanted.time_limit is None else chunks(places, size * stride)
    runs = [[indices[at] for at in run] for run in runs]
    if settings.sort_by:  # all at once, as reading the samples may start workers
        order = indices_in(planned(changes_in(settings), runs, opened(rebuilt).loader))
        turn = {source.key(index): at for at, index in enumerate(order)}
        runs = [sorted(run, key=lambda it: turn[source.key(it)]) for run in runs]
    plan = [batch for run in runs for batch in chunks(run, size)]
    return Draw(_loading(rebuilt, plan), "samples", len(indices), plan, source, stride)


def _of_batches(
    source: Indexed, entries: list[Any], rebuilt: Any, wanted: Wanted, count: Any
) -> Draw:
    """The source makes its own batches, which may have a meaning, so they stay whole."""
    places, each = shuffled_places(entries, wanted.seed), 1
    if isinstance(wanted.subset, Integral) and entries:
        with fixed_seed():
            each = _size(next(iter(_loading(rebuilt, [entries[places[0]]]))), count)
    places = places[: wanted.how_many(len(entries), each)]
    plan = [entries[it] for it in (sorted(places) if wanted.time_limit is None else places)]
    return Draw(_loading(rebuilt, plan), "batches", len(entries), plan, source)


def _of_a_stream(batches: Any, wanted: Wanted, count: Any) -> Draw:
    if wanted.time_limit is not None:
        raise InputError(
            "time_limit= scores samples in a random order, and this source can only be read from "
            "its start. Pass subset=, which draws over the whole stream, or use a dataset with "
            "__getitem__."
        )
    source, size = opened(batches).loader, functools.partial(_size, count=count)
    stream = DrawnStream(source, wanted.subset, wanted.seed, size)
    unit = "samples" if has_samples(source) else "batches"
    return Draw(with_loader(batches, lambda _: stream, on_ranks=True), unit, stream=stream)


def _size(batch: Any, count: Any) -> int:
    parts = batch if isinstance(batch, tuple | list) else (batch,)
    if (size := count(batch) if count else count_samples(*parts)) is None:
        raise InputError(
            "subset= is a number of samples, and this batch's shapes do not tell how many it has. "
            "Pass count=, or a share such as subset=0.1."
        )
    return max(1, size)


def _loading(batches: Any, plan: list[Any]) -> Any:
    return with_loader(batches, lambda loader: loading(loader, plan), on_ranks=True)
