"""Which samples a subset or a time limit scores, and in which batches."""

import dataclasses
import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler

from evalkit.base.checks import duration, whole_number
from evalkit.base.errors import InputError
from evalkit.base.loader_wrappers import is_shared
from evalkit.base.random_state import fixed_seed
from evalkit.batches.counting import count_samples
from evalkit.changes.settings import Settings, changes_in, planned
from evalkit.data.indexed import Indexed, indexed
from evalkit.data.loaders import length_of
from evalkit.data.plans import Plan, chunks, indices_in, shuffled_places
from evalkit.data.rebuilding import batch_size_of, loading, opened, with_loader
from evalkit.data.replanned import Replanned
from evalkit.distributed.gather_scatter import Rounds
from evalkit.distributed.mailbox import Mailbox
from evalkit.evaluation.parts.streams import DrawnStream, has_samples

OPTIONS = ("subset", "seed", "intervals", "ids", "groups")
_SORTED_TOGETHER = 8  # batches, under a time limit


@dataclass(frozen=True)
class Wanted:
    """The options of `evaluate` that this package serves."""

    subset: Any = None
    time_limit: float | None = None
    seed: int = 0
    intervals: bool = False
    ids: Callable[[Any], Any] | None = None
    groups: Callable[[Any], Any] | None = None
    is_frequent: bool = (
        False  # during training, where a part has intervals only if they are asked for
    )

    @classmethod
    def taken_from(cls, options: dict[str, Any], is_frequent: bool = False) -> "Wanted":
        """They are no longer in `options` afterwards."""
        return cls(
            **{it: options.pop(it) for it in OPTIONS if it in options}, is_frequent=is_frequent
        )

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
        is_a_part = (self.subset, self.time_limit) != (None, None) and not self.is_frequent
        return self.intervals or self.groups is not None or is_a_part

    @property
    def watches_samples(self) -> bool:
        return self.needs_intervals or self.ids is not None

    @property
    def samples(self) -> str:
        """Which are drawn, in words. Nothing if all are."""
        return "" if self.takes_all(None) else f"subset={self.subset} with seed={self.seed}"

    def of_all(self) -> "Wanted":
        return dataclasses.replace(self, subset=None)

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


class Population(NamedTuple):
    """What is drawn from."""

    source: Indexed
    unit: str  # "samples", or "batches" where the source makes its own, which may have a meaning
    items: list[Any]  # their indices, or the entries of its plan, in the order of a plain run
    batch_size: int  # in items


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
    sampler: Any = getattr(opened(given).loader, "batch_sampler", None)
    is_alone = not (distributed or presharded)  # a rank's sampler may have only its own samples
    most = length_of(sampler.sampler) if type(sampler) is BatchSampler and is_alone else None
    if wanted.takes_all(most) and _is_indexed(given):
        return Draw(rebuilt)
    if (whole := population(given, settings, distributed, presharded)) is None:
        return _of_a_stream(rebuilt, wanted, count)
    places, each = shuffled_places(whole.items, wanted.seed), 1
    if whole.unit == "batches" and isinstance(wanted.subset, Integral) and places:
        with fixed_seed():
            each = _size(next(iter(_loading(rebuilt, [whole.items[places[0]]]))), count)
    places = places[: wanted.how_many(len(places), each)]
    stride = _SORTED_TOGETHER if settings.sort_by and wanted.time_limit is not None else 1
    # Without a time limit they keep the loader's order, which may keep like samples together.
    in_turn = wanted.time_limit is not None
    runs = chunks(places, whole.batch_size * stride) if in_turn else [sorted(places)]
    plan = plan_of(batches_of(runs, whole, settings, rebuilt), whole)
    return Draw(_loading(rebuilt, plan), whole.unit, len(whole.items), plan, whole.source, stride)


def _is_indexed(given: Any) -> bool:
    return indexed(opened(given).loader, on_ranks=False) is not None


def population(
    given: Any, settings: Settings, distributed: bool, presharded: bool, own_batches: bool = False
) -> Population | None:
    """None for a stream."""
    whole = opened(given, presharded)
    source = indexed(whole.loader, on_ranks=distributed or is_shared(given))
    if source is None and not whole.presharded:
        return None
    entries = None if source is None or presharded else _entries(source, distributed)
    if source is None or entries is None:
        raise InputError(
            "A part is drawn from all of the data, and here each rank has its own. Give every "
            "rank the same loader, and it will be shared out."
        )
    sampler = getattr(whole.loader, "batch_sampler", None)
    regroups = settings.batch_size or settings.sort_by or isinstance(sampler, Replanned)
    if not own_batches and (type(sampler) is BatchSampler or (sampler is not None and regroups)):
        size = settings.batch_size or batch_size_of(whole.loader) or 1
        return Population(source, "samples", indices_in(entries), size)
    return Population(source, "batches", entries, 1)


def batches_of(runs: Plan, whole: Population, settings: Settings, rebuilt: Any) -> Plan:
    """Each run of places among the items, sorted as the settings say, and cut into batches."""
    if settings.sort_by:  # all at once, as reading the samples may start workers
        indices, key = [[whole.items[at] for at in run] for run in runs], whole.source.key
        order = indices_in(planned(changes_in(settings), indices, opened(rebuilt).loader))
        turn = {key(index): at for at, index in enumerate(order)}
        runs = [sorted(run, key=lambda at: turn[key(whole.items[at])]) for run in runs]
    return [batch for run in runs for batch in chunks(run, whole.batch_size)]


def plan_of(batches: Plan, whole: Population) -> list[Any]:
    """What the source loads for each of those."""
    items = [[whole.items[at] for at in batch] for batch in batches]
    return items if whole.unit == "samples" else [entry for (entry,) in items]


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
